-- Posts the file args[1], and writes each reply that differs from all before it to args[2], to be checked.
local seen, replies = {}, nil

function init(args)
  wrk.method = "POST"
  wrk.body = io.open(args[1], "rb"):read("*a")
  replies = io.open(args[2], "wb")
end

function response(status, headers, body)
  if not seen[body] then
    seen[body] = true
    replies:write(body, "\0")
    replies:flush()
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), failed)
end

// The service's REST interface, and the key that goes with each request.

const KEY = "lossd-key";
const GATEWAY_FAILURES = [502, 503, 504];

export const key = {
  get: () => sessionStorage.getItem(KEY) ?? "",
  set: (value) => sessionStorage.setItem(KEY, value.trim()),
};

export class ServiceError extends Error {
  constructor({ code, message, field }) {
    super(message);
    Object.assign(this, { code, field });
  }
}

/** The reply's text. A path is relative to the page, so that a proxy may serve the service under a prefix. */
export async function fetchText(path, signal, call) {
  if (!/^[ -~]*$/.test(key.get())) {
    throw new ServiceError({ code: "UNAUTHENTICATED", message: "a key has only ASCII letters, digits and signs" });
  }
  const options = call ? { method: "POST", body: JSON.stringify(call) } : { cache: "no-store" };
  const headers = call ? { "Content-Type": "application/json" } : {};
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  let reply, text;
  try {
    reply = await fetch(path, { ...options, headers, signal });
    text = await reply.text();
  } catch {
    throw new ServiceError({ code: "UNAVAILABLE", message: "The server did not answer." });
  }
  if (reply.ok) return text;
  const isJson = reply.headers.get("Content-Type") === "application/json";
  const stated = isJson && JSON.parse(text).error;
  if (stated?.message) throw new ServiceError(stated);
  const code = GATEWAY_FAILURES.includes(reply.status) ? "UNAVAILABLE" : "UNKNOWN";
  throw new ServiceError({ code, message: `The server answered ${reply.status} ${reply.statusText}.` });
}

export const request = async (path, signal, call) => JSON.parse(await fetchText(path, signal, call));

export async function batch(calls, signal) {
  const { results } = await request("v1/batch", signal, { calls });
  const failed = results.find((result) => result.error);
  if (failed) throw new ServiceError(failed.error);
  return results;
}

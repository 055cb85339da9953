// The service's REST interface, and the key that goes with each request.

const KEY = "lossd-key";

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

/** A path is relative to the page, so that a proxy may serve the service under a prefix. */
export async function send(method, path, body) {
  if (!/^[ -~]*$/.test(key.get())) {
    throw new ServiceError({ code: "UNAUTHENTICATED", message: "a key has only ASCII letters, digits and signs" });
  }
  const headers = body === undefined ? {} : { "Content-Type": "application/json" };
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  try {
    return await fetch(path, { method, headers, body });
  } catch {
    throw new ServiceError({ code: "UNAVAILABLE", message: "The server did not answer. Is it still running?" });
  }
}

export async function request(path, call) {
  const reply = await send(call ? "POST" : "GET", path, call && JSON.stringify(call));
  const body = await reply.json().catch(() => null);
  if (reply.ok && body) return body;
  throw new ServiceError(body?.error ?? { message: `The server answered ${reply.status} ${reply.statusText}.` });
}

export async function batch(calls) {
  const { results } = await request("v1/batch", { calls });
  const failed = results.find((result) => result.error);
  if (failed) throw new ServiceError(failed.error);
  return results;
}

/** One run of `work` at a time. Changes made meanwhile cause one more run, so the last one always shows. */
export function latest(work) {
  let running = false;
  let stale = false;
  return async () => {
    stale = true;
    if (running) return;
    running = true;
    try {
      while (stale) {
        stale = false;
        await work(() => stale);
      }
    } finally {
      running = false;
    }
  };
}

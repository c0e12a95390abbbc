// Requests to the server. Their URLs are relative to this module's, which contains the token.

const baseUrl = new URL("..", import.meta.url);

/** The server has stopped, or has been restarted with a new token. */
export class DisconnectedError extends Error {}

export const makeUrl = (path, query = {}) => `${new URL(path, baseUrl)}?${new URLSearchParams(query)}`;
export const getJson = (path, query) => fetchJson(makeUrl(path, query));
export const postJson = (path, body) =>
  fetchJson(makeUrl(path), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => null);
  if (!response || response.status === 403) throw new DisconnectedError("the server has stopped");
  if (response.status === 500) throw new Error("the server failed; see its terminal for the cause");
  const content = await response.json();
  if (!response.ok) throw new Error(content.error);
  return content;
}

/** Serialize calls of `task`. Calls made during a run are coalesced into one further run. */
export function coalesceCalls(task) {
  const enqueue = createQueue();
  let queued = null;
  const run = () => {
    queued = null;
    return task();
  };
  return () => (queued ??= enqueue(run));
}

/** Return a function that runs each task after the previous one has settled, and resolves to its result. */
export function createQueue() {
  let last = Promise.resolve();
  return (task) => {
    const result = last.then(task);
    last = result.catch(() => {});
    return result;
  };
}

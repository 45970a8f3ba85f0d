// Calls the server, and asks the user for its API key when it wants one.

import { byId } from "./dom.js";

const DATA_PREFIX = "data: ";

let keyPrompt = null; // while the dialog is open, the promise that all refused calls wait for

/** Is thrown when the server can't be reached, or takes too long. */
export class OfflineError extends Error {}

/**
 * Returns the response to a GET, or to a POST if there is a body. After a 401 it asks for the key and tries again.
 * Any other failure throws an Error with the server's own message, and with its `code` and `class` as `cause`.
 */
export async function call(path, body, { signal, timeoutMs } = {}) {
  while (true) {
    const key = storedKey();
    const response = await fetchWithKey(path, body, timeoutMs ? AbortSignal.timeout(timeoutMs) : signal, key);
    if (response.ok) return response;
    if (response.status !== 401) {
      const content = await response.json().catch(() => ({}));
      throw errorOf(content.error ?? `The server answered with status ${response.status}.`);
    }
    // Another call may have got a new key meanwhile.
    if (key === storedKey()) await askForKey(Boolean(key));
  }
}

/** Returns the result of one of llmrun's own routes. With a model, it is the Python API's method of that name. */
export async function callOwn(method, model, keywords = {}) {
  const response = await call(`llmrun/v1/${method}`, model && { model, arguments: keywords });
  return (await response.json()).result;
}

/** Yields the JSON of each server-sent event. It throws if an event is an error, or if the stream is cut off. */
export async function* events(response) {
  for await (const line of lines(response)) {
    if (line === `${DATA_PREFIX}[DONE]`) return;
    if (line.startsWith(DATA_PREFIX)) yield parseEvent(line.slice(DATA_PREFIX.length));
  }
}

/** Yields the JSON of each line until the caller stops. It throws as `events` does. */
export async function* jsonLines(response) {
  for await (const line of lines(response)) yield parseEvent(line);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read().catch((error) => {
      if (error.name === "AbortError") throw error;
      return { done: true };
    });
    if (done) throw new OfflineError("The connection to the server was lost.");
    const parts = (unfinishedLine + value).split("\n");
    unfinishedLine = parts.pop();
    yield* parts;
  }
}

function parseEvent(text) {
  const event = JSON.parse(text);
  if (event.error) throw errorOf(event.error);
  return event;
}

function errorOf(fields) {
  return new Error(fields.message ?? fields, { cause: fields });
}

async function fetchWithKey(path, body, signal, key) {
  // A header takes only Latin-1, so each byte of the key's UTF-8 goes as one character.
  const headers = { "X-Api-Key": String.fromCharCode(...new TextEncoder().encode(key)) };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : { method: "GET" };
  try {
    return await fetch(path, { ...request, headers, signal });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new OfflineError("The server doesn't answer.");
  }
}

function storedKey() {
  return sessionStorage.getItem("key") ?? "";
}

/** Opens the dialog unless it is open, and returns a promise that resolves once a key has been stored. */
function askForKey(wasRefused) {
  keyPrompt ??= new Promise((resolve) => {
    byId("login-error").textContent = wasRefused ? "That key was refused." : "";
    byId("login").onclose = () => {
      sessionStorage.setItem("key", byId("key").value.trim());
      byId("key").value = "";
      keyPrompt = null;
      resolve();
    };
    byId("login").showModal();
  });
  return keyPrompt;
}

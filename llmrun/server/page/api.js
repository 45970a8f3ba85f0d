// Calls the server, and asks the user for its API key when it wants one.

import { byId } from "./dom.js";

const DATA_PREFIX = "data: ";

let keyPrompt = null; // while the dialog is open, the promise that all refused calls wait for

/**
 * Returns the response to a GET, or to a POST if there is a body. After a 401 it asks for the key and tries again.
 * Any other failure throws an Error with the server's own message.
 */
export async function call(path, body, signal) {
  while (true) {
    const key = storedKey();
    const response = await fetchWithKey(path, body, signal, key);
    if (response.ok) return response;
    if (response.status !== 401) {
      const content = await response.json().catch(() => ({}));
      throw new Error(content.error?.message ?? `The server answered with status ${response.status}.`);
    }
    // Another call may have got a new key meanwhile.
    if (key === storedKey()) await askForKey(Boolean(key));
  }
}

/** Yields the JSON of each server-sent event. It throws if an event is an error, or if the stream is cut off. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith(DATA_PREFIX)) continue;
      const data = line.slice(DATA_PREFIX.length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function fetchWithKey(path, body, signal, key) {
  // A header takes only Latin-1, so each byte of the key's UTF-8 goes as one character.
  const headers = { "X-Api-Key": String.fromCharCode(...new TextEncoder().encode(key)) };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : { method: "GET" };
  try {
    return await fetch(path, { ...request, headers, signal });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server doesn't answer.");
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

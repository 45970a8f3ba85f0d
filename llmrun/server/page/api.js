// Calls the server, and asks for its key when it wants one.

import { byId } from "./dom.js";

let asking = null;

function askForKey(wasWrong) {
  asking ??= new Promise((resolve) => {
    byId("login-error").textContent = wasWrong ? "That key was refused." : "";
    byId("login").onclose = () => {
      sessionStorage.setItem("key", byId("key").value.trim());
      byId("key").value = "";
      asking = null;
      resolve();
    };
    byId("login").showModal();
  });
  return asking;
}

/** A POST if there is a body. It throws an Error with the server's own words. */
export async function call(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem("key") ?? "";
    const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header takes no other characters
    const request = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers: { "X-Api-Key": bytes } };
    const response = await fetch(path, { ...request, signal }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server doesn't answer.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const content = await response.json().catch(() => ({}));
      throw new Error(content.error?.message ?? `The server answered with status ${response.status}.`);
    }
    if (key === (sessionStorage.getItem("key") ?? "")) await askForKey(Boolean(key));
  }
}

/** The JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

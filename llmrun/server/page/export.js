// Turns a conversation into the messages of a request, and into files to download.

import { element } from "./dom.js";

const SAVED_CHAT_VERSION = 1; // of the files that `llmrun chat` opens with /load

/** Returns the messages of those turns that got an answer. */
export function answeredMessages(turns) {
  const answerOf = ({ content, reasoning }) => ({ role: "assistant", content, reasoning_content: reasoning });
  return turns.filter(({ reply }) => reply.content).flatMap((turn) => [questionOf(turn), answerOf(turn.reply)]);
}

export function questionOf({ text, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

/** Returns the sampling settings that are filled in. */
export function samplingOf(settings) {
  const given = ["temperature", "max_tokens"].filter((name) => settings[name]);
  return Object.fromEntries(given.map((name) => [name, Number(settings[name])]));
}

export function exportJson({ model, settings, turns }, title) {
  const last = turns.at(-1);
  const content = {
    version: SAVED_CHAT_VERSION,
    model,
    system: settings.system || null,
    settings: samplingOf(settings),
    template_options: { reasoning: settings.reasoning || null },
    messages: answeredMessages(turns),
    unanswered: last && !last.reply.content ? questionOf(last) : null,
  };
  download(title, "json", JSON.stringify(content, null, 2));
}

export function exportMarkdown({ model, settings, turns }, title) {
  const sections = settings.system ? ["## System prompt", settings.system] : [];
  for (const { text, images, reply } of turns) {
    sections.push("## You", ...images.map((url) => `![An image](${url})`), text);
    if (reply.content) sections.push(`## ${model || "The model"}`, reply.content);
  }
  download(title, "md", `${sections.join("\n\n")}\n`);
}

function download(title, extension, text) {
  const name = `${title.replace(/[.?!\s]+$/, "")}.${extension}`;
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

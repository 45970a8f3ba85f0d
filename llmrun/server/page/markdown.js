// The Markdown that models write, as elements. HTML stays text, and an image is only a link, so nothing is fetched.

import { element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const DEEPEST = 12;

const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]#|~<>.])/,
    /(?<ticks>`{1,3})(?<code>.{1,2000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    // Not inside a word, which keeps 2*3*4 and snake_case_names as they are.
    /(?<![\w)*])(?<mark>\*\*|__|~~)(?<inner>\S[^]{0,1000}?)(?<!\s)\k<mark>(?![*_])/,
    /(?<![\w)*])(?<single>[*_])(?<slanted>[^\s*_].{0,1000}?)(?<![\s*])\k<single>(?![\w*])/,
  ]
    .map((each) => each.source)
    .join("|"),
  "g",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at], at === start)) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line)) || startsTable();

  function list(first) {
    const isSibling = (item) => item && item[1].length <= first[1].length + 1 && !item[2] === !first[2];
    const node = first[2] ? element("ol", { start: Number(first[2]) }) : element("ul");
    for (let item; isSibling((item = ITEM.exec(lines[at] ?? ""))); ) {
      const head = lines[at++].slice(item[0].length);
      let fence = null; // in which a model may forget the list's indent
      const rest = takeWhile((line) => {
        const belongs = fence || !line.trim() || line.search(/\S/) > item[1].length + 1;
        fence = fence ? !isClosing(line, fence) && fence : FENCE.exec(line)?.[2];
        return belongs;
      });
      node.append(element("li", {}, blocks([head, ...dedent(rest, item[0].length)], depth + 1)));
    }
    return node;
  }

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !isClosing(each, match[2])); // or to the end, while it streams in
      nodes.push(element("pre", { tabIndex: 0 }, element("code", {}, dedent(code, match[1].length).join("\n"))));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.push(element(`h${Math.min(6, match[1].length + 2)}`, {}, inline(match[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      nodes.push(list(match));
    } else if (startsTable()) {
      const [head, , ...rows] = takeWhile((each) => each.includes("|"));
      nodes.push(element("table", {}, row(head, "th"), rows.map((each) => row(each, "td"))));
    } else {
      const text = takeWhile((each, isFirst) => isFirst || (each.trim() && !startsBlock(each)));
      nodes.push(element("p", {}, inline(text.join("\n"))));
    }
  }
  return nodes;
}

const isClosing = (line, fence) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
const dedent = (lines, width) => lines.map((line) => line.slice(Math.min(width, Math.max(0, line.search(/\S/)))));

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim().replaceAll("\\|", "|")))));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, address, mark, inner, slanted }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (label) return element("a", { href: address, title: address, target: "_blank", rel: "noreferrer" }, label);
  return element(slanted ? "em" : mark === "~~" ? "del" : "strong", {}, inline(slanted ?? inner));
}

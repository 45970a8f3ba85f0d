// Turns the Markdown that models write into elements. HTML stays text and an image is a link, so nothing is fetched.

import { actionButton, element } from "./dom.js";

const FENCE = /^(?<indent>\s*)(?<mark>`{3,}|~{3,})[^`]*$/;
const HEADING = /^(?<hashes>#{1,6}) +(?<text>.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(?<indent>\s*)(?:[-*+]|(?<number>\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const MAX_DEPTH = 12; // of lists and quotes within each other, below which the text is shown as it is
const PAGE_HEADING_LEVELS = 2; // a reply's headings rank below the page's own

// Every repeat is bounded, since a reply is parsed again for each frame while it streams in.
const INLINE_PATTERNS = [
  // A Windows path and a Python name such as __init__ would lose characters to Markdown's rules.
  /(?<path>(?<![^\s("'])[^\s`*[]{0,200}?(?:[A-Za-z]:\\|[A-Za-z%\\]\\[.A-Za-z])[^\s`*]{0,500})/,
  /(?<dunder>(?<!\w)__[a-z]\w{0,60}?__(?!\w))/,
  /\\(?<escaped>[\\`*_[\]#|~<>.])/,
  /(?<ticks>`{1,3})(?<code>.{1,2000}?)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]\n]{1,500})\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
  // Emphasis doesn't start inside a word, which keeps 2*3*4 and snake_case_names as they are.
  /(?<![\w)*])(?<doubleMark>\*\*|__|~~)(?<marked>\S[^]{0,1000}?)(?<!\s)\k<doubleMark>(?![*_])/,
  /(?<![\w)*.])(?<singleMark>[*_])(?<italic>[^\s*_].{0,1000}?)(?<![\s*])\k<singleMark>(?![\w*])/,
];
const INLINE = new RegExp(INLINE_PATTERNS.map((each) => each.source).join("|"), "g");

/** Returns the elements for a text, which may end anywhere. */
export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  return new BlockParser(lines, depth).parse();
}

/** Reads lines from first to last. Each method that returns an element starts at its first line, and consumes it. */
class BlockParser {
  constructor(lines, depth) {
    this.lines = lines;
    this.depth = depth;
    this.index = 0; // of the next line
  }

  parse() {
    const nodes = [];
    while (this.index < this.lines.length) {
      if (this.peek().trim()) nodes.push(this.block());
      else this.take();
    }
    return nodes;
  }

  block() {
    const line = this.peek();
    if (FENCE.test(line)) return this.codeBlock();
    if (HEADING.test(line)) return this.heading();
    if (RULE.test(line)) return this.rule();
    if (QUOTE.test(line)) return this.quote();
    if (ITEM.test(line)) return this.list();
    if (this.isAtTable()) return this.table();
    return this.paragraph();
  }

  codeBlock() {
    const { indent, mark } = FENCE.exec(this.take()).groups;
    const code = this.takeWhile((line) => !closesFence(line, mark));
    this.take(); // the closing fence, which may not have come yet
    const block = element("pre", { tabIndex: 0 }, element("code", {}, dedent(code, indent.length).join("\n")));
    const button = actionButton("Copy", "copy-code", { ariaLabel: "Copy the code" });
    return element("div", { className: "code" }, button, block);
  }

  heading() {
    const { hashes, text } = HEADING.exec(this.take()).groups;
    return element(`h${Math.min(6, hashes.length + PAGE_HEADING_LEVELS)}`, {}, inline(text));
  }

  rule() {
    this.take();
    return element("hr");
  }

  quote() {
    const quoted = this.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", {}, blocks(quoted, this.depth + 1));
  }

  list() {
    const first = ITEM.exec(this.peek()).groups;
    const node = first.number ? element("ol", { start: Number(first.number) }) : element("ul");
    while (isSiblingItem(this.peek(), first)) node.append(this.listItem());
    return node;
  }

  listItem() {
    const firstLine = this.take();
    const item = ITEM.exec(firstLine);
    const markerWidth = item[0].length;
    let openFence = null; // within a code block, a model may forget the list's indent
    const rest = this.takeWhile((line) => {
      if (openFence) {
        if (closesFence(line, openFence)) openFence = null;
        return true;
      }
      openFence = FENCE.exec(line)?.groups.mark;
      return !line.trim() || indentOf(line) > item.groups.indent.length + 1;
    });
    return element("li", {}, blocks([firstLine.slice(markerWidth), ...dedent(rest, markerWidth)], this.depth + 1));
  }

  table() {
    const lines = this.takeWhile((line) => line.includes("|"));
    const body = lines.slice(2).map((line) => tableRow(line, "td")); // the second line is the rule
    return element("div", { className: "table", tabIndex: 0 }, element("table", {}, tableRow(lines[0], "th"), body));
  }

  paragraph() {
    const firstLine = this.take();
    const rest = this.takeWhile((line) => line.trim() && !this.isAtOtherBlock());
    return element("p", {}, inline([firstLine, ...rest].join("\n")));
  }

  isAtTable() {
    return this.peek().includes("|") && TABLE_RULE.test(this.peek(1));
  }

  isAtOtherBlock() {
    return [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(this.peek())) || this.isAtTable();
  }

  /** Returns a line without consuming it, or an empty one past the end. */
  peek(ahead = 0) {
    return this.lines[this.index + ahead] ?? "";
  }

  take() {
    const line = this.peek();
    this.index++;
    return line;
  }

  takeWhile(test) {
    const taken = [];
    while (this.index < this.lines.length && test(this.peek())) taken.push(this.take());
    return taken;
  }
}

/** Returns whether a line starts an item of the same list as `first`: of its kind, and at about its indent. */
function isSiblingItem(line, first) {
  const item = ITEM.exec(line)?.groups;
  if (!item) return false;
  return item.indent.length <= first.indent.length + 1 && Boolean(item.number) === Boolean(first.number);
}

function closesFence(line, mark) {
  return line.trim().startsWith(mark) && /^[`~]+$/.test(line.trim());
}

/** Returns the width of a line's leading space, which is 0 for a blank line. */
function indentOf(line) {
  return Math.max(0, line.search(/\S/));
}

function dedent(lines, maxWidth) {
  return lines.map((line) => line.slice(Math.min(maxWidth, indentOf(line))));
}

function tableRow(line, cellTag) {
  const withoutBorders = line.trim().replace(/^\||\|$/g, "");
  const texts = withoutBorders.split(/(?<!\\)\|/).map((text) => text.trim().replaceAll("\\|", "|"));
  const cells = texts.map((text) => element(cellTag, {}, inline(text)));
  return element("tr", {}, cells);
}

/** Returns the strings and elements for the text within one block. */
function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), inlineNode(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function inlineNode({ path, dunder, escaped, code, label, address, doubleMark, marked, italic }) {
  const literal = path ?? dunder ?? escaped;
  if (literal) return literal;
  if (code) return element("code", {}, code);
  if (label) return element("a", { href: address, title: address, target: "_blank", rel: "noreferrer" }, label);
  if (italic) return element("em", {}, inline(italic));
  return element(doubleMark === "~~" ? "del" : "strong", {}, inline(marked));
}

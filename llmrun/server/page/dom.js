// All of the page is built with these. A string becomes a text node, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

/** Only if it differs, or a screen reader would read it out again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

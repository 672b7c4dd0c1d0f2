// DOM helpers. All elements are created here, and string children always become text nodes.

export const $ = (selector) => document.querySelector(selector);

// Example: createElement("p.hint", { title: "More" }, "Some text"). Falsy children are skipped.
export function createElement(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  return setChildren(element, ...children);
}

// Unlike replaceChildren, this does not detach existing children, so they keep focus and layout.
export function setChildren(element, ...children) {
  const toNode = (child) => (child instanceof Node ? child : new Text(child));
  const nodes = new Set(children.flat(Infinity).filter(Boolean).map(toNode));
  for (const child of [...element.childNodes]) if (!nodes.has(child)) child.remove();
  let next = element.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else element.insertBefore(node, next);
  }
  return element;
}

// The style sheet derives the element's size or position from `--fraction`, in [0, 1].
export function createBar(selector, fraction) {
  const element = createElement(selector);
  element.style.setProperty("--fraction", Math.min(1, Math.max(0, fraction || 0)));
  return element;
}

export const createPlaceholder = (text) => createElement("span.placeholder", {}, text);

export function createImage(src, alt = "") {
  const onerror = ({ target }) => target.replaceWith(createPlaceholder("Unreadable"));
  return createElement("img", { loading: "lazy", draggable: false, alt, onerror, src });
}

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

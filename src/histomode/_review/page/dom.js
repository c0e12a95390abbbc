// DOM helpers. No string is ever parsed as markup.

export const $ = (selector) => document.querySelector(selector);

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** `html.li(properties, ...children)` creates an element of that tag. Falsy children are skipped. */
export const html = new Proxy({}, { get: (_, tag) => createElement.bind(null, tag) });

export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const createSwatch = (rgb) => html.i({ className: "swatch", style: `background: rgb(${rgb})` });

/** Replace the children of `container` in `section`, and hide the section if there are none. */
export function fillSection(section, container, children) {
  $(section).hidden = !children.length;
  $(`${section} ${container}`).replaceChildren(...children);
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const toSentence = (text) => text[0].toUpperCase() + text.slice(1).replace(/\.?$/, ".");

let toastTimer;

export function showToast(text, isError = false) {
  Object.assign($("#toast"), {
    textContent: toSentence(text),
    className: isError ? "error" : "",
    hidden: false,
  });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), isError ? 5000 : 2500);
}

// Elements and numbers. Strings only ever enter the page as text nodes.

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const template = (id) => document.getElementById(id).content.cloneNode(true);

/** The names whose value is true, as a class attribute. */
export const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");

export const wantsStillness = () => matchMedia("(prefers-reduced-motion: reduce)").matches;

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;

export const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`);

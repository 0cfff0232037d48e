// Elements, which Preact redraws in place, so that focus and scroll stay. Text only ever goes in as text nodes, so a
// model's names cannot become markup.
import { printable } from "../../report/html/labels.js";

export const { useLayoutEffect, useMemo, useRef, useState } = globalThis.preactHooks;

const TYPING_MILLISECONDS = 180;

// What is false, 0, empty or missing is left out.
function shown(child) {
  if (!child) return null;
  if (Array.isArray(child)) return child.map(shown);
  return typeof child === "object" ? child : String(child).split("\n").map(printable).join("\n");
}

// `tag` may also be a component.
export const html = (tag, attributes = {}, ...children) => globalThis.preact.h(tag, attributes, ...shown(children));

export const button = (label, onclick, attributes = {}) =>
  html("button", { type: "button", class: "button", onclick, ...attributes }, label);

// `choices` holds pairs of a value and its label.
export function select(label, choices, value, onchange) {
  const options = choices.map(([value, text]) => html("option", { value }, text));
  return html("select", { "aria-label": label, value, onchange: (event) => onchange(event.target.value) }, options);
}

export const pairs = (names) => names.map((name) => [name, name]);

export const labelled = (label, control) => html("label", { class: "field" }, html("span", {}, label), control);

export const notice = (title, ...more) => html("div", { class: "notice" }, html("h3", {}, title), more);

export const warning = (text, ...more) => text && html("p", { class: "warning", role: "status" }, text, ...more);

export const commandLine = (text) => html("pre", { class: "command" }, text);

export const firstSteps = (title, commands) =>
  notice(title, html("p", {}, "Run one of these. The models appear here by themselves."), commands.map(commandLine));

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A long name may wrap after each of its parts.
export const breakable = (name) =>
  name.split(/(?<=[_./@])|(?<=[a-z]{4})(?=[A-Z])|(?<=\dx)(?=\d)/).flatMap((part, i) =>
    i ? [html("wbr"), part] : [part]
  );

export function useListener(target, name, listener) {
  useLayoutEffect(() => {
    target.addEventListener(name, listener);
    return () => target.removeEventListener(name, listener);
  });
}

// An input that follows `value` when that changes, and otherwise leaves alone what is being typed.
// `onPause` gets its text when the typing pauses.
export function Input({ value, onPause, ...attributes }) {
  const [ref, timer] = [useRef(), useRef()];
  useLayoutEffect(() => {
    if (ref.current.value === value) return;
    clearTimeout(timer.current);
    ref.current.value = value;
    if (document.activeElement === ref.current) ref.current.select();
  }, [value]);
  useLayoutEffect(() => () => clearTimeout(timer.current), []);
  const oninput = ({ target }) => {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => onPause?.(target.value), TYPING_MILLISECONDS);
  };
  return html("input", { ref, oninput, ...attributes });
}

// The URL holds all of a view's state, as #/view?name=value.

export function current() {
  const [, view, query] = location.hash.match(/^#\/([^?]*)\??(.*)/s) ?? [];
  return { view: view || "models", state: new URLSearchParams(query) };
}

// A list gives a name several values, and null removes it.
export function changed(state, changes) {
  const next = new URLSearchParams(state);
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const one of [value ?? []].flat()) next.append(name, one);
  }
  return next;
}

export const only = (state, ...names) => new URLSearchParams([...state].filter(([name]) => names.includes(name)));

export const link = (view, values, state = "") => `#/${view}?${changed(state, values)}`.replace(/\?$/, "");

// Typing replaces the last entry of the history, so that Back does not undo it letter by letter.
export function change(changes, { replace = false } = {}) {
  const { view, state } = current();
  const url = link(view, changes, state);
  history[replace || url === location.hash ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new Event("hashchange"));
}

// For an input whose text is `name` in the URL.
export const typed = (name, more = {}) => (text) =>
  change({ [name]: text || null, ...more }, { replace: current().state.has(name) });

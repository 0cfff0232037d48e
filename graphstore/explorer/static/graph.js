// Draws the picture that the server lays out. A click unfolds a part, folds a frame or chooses a node.
import { whenResized } from "../../report/html/charts.js";
import { failure, useAnswer } from "./api.js";
import { button, counted, html, useLayoutEffect, useListener, useRef, useState } from "./dom.js";
import { change, changed } from "./route.js";
import { viewport } from "./viewport.js";

const pressable = (label, key, act) => ({
  role: "button",
  tabindex: 0,
  "aria-label": label,
  "data-key": key,
  key,
  onclick: act,
  onkeydown: (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    act();
  },
});

const at = ({ x, y }) => `translate(${x} ${y})`;

function drawArrow({ curve: [start, ...curve], tip, label, label_at, tooltip, is_far }, isDimmed) {
  const [fromX, fromY] = curve.at(-1);
  const [dx, dy] = [(tip[0] - fromX) / 2, (tip[1] - fromY) / 2];
  return html(
    "g",
    { class: `arrow${is_far ? " far" : ""}${isDimmed ? " dimmed" : ""}` },
    html("title", {}, tooltip),
    html("path", { d: `M${start}C${curve.join(" ")}` }),
    html("polygon", { points: `${tip} ${fromX - dy},${fromY + dx} ${fromX + dy},${fromY - dx}` }),
    label_at && html("text", { x: label_at[0], y: label_at[1] + 3 }, label),
  );
}

function drawPort({ title, width, height, ...place }) {
  const outline = html("rect", { width, height, rx: height / 2 });
  return html("g", { class: "port", transform: at(place) }, outline, html("text", { x: width / 2, y: 15 }, title));
}

function drawBox(box, picture, act) {
  const { width, height, kind } = box;
  const isGroup = kind !== "node";
  const states = {
    selected: box.key === picture.selected,
    marked: box.marked,
    dimmed: picture.marked != null && !box.marked && box.key !== picture.selected,
    unknown: box.is_unknown,
    fused: box.is_kernel,
  };
  const classes = ["box", kind, ...Object.keys(states).filter((name) => states[name])].join(" ");
  const label = `${isGroup ? "Unfold " : ""}${box.title}, ${box.detail}`;
  const stack = kind === "repeat" ? [6, 3] : [];
  return html(
    "g",
    { class: classes, transform: at(box), ...pressable(label, box.key, act) },
    html(
      "title",
      {},
      box.tooltip,
      box.share && `\n${box.share} of the model's ${picture.measure}, over all its copies`,
    ),
    stack.map((offset) => html("rect", { class: "face", x: offset, y: offset, width, height, rx: 6 })),
    html("rect", { class: "face", width, height, rx: 6 }),
    html("rect", { class: "heat", width, height, rx: 6, "fill-opacity": 0.62 * box.heat }),
    html("circle", { cx: 12, cy: 13, r: 3.5, fill: box.color }),
    html("text", { class: "title", x: 21, y: 17 }, box.title),
    html("text", { class: "detail", x: 9, y: 31 }, box.detail),
    html("text", { class: "share", x: width - 8, y: 31 }, box.share),
    isGroup && html("text", { class: "sign", x: width - 8, y: 17 }, "+"),
    isGroup && box.marked && html("text", { class: "count", x: width, y: -4 }, box.marked.toLocaleString("en")),
  );
}

const drawArea = ({ kind, x, y, width, height }) => html("rect", { class: `area ${kind}`, x, y, width, height, rx: 9 });

function drawTitle(frame, setCopy) {
  const { key, title, copy, copies } = frame;
  const step = (label, sign, by, x) =>
    html(
      "g",
      pressable(`${label} copy of ${title}`, `${key} ${label}`, () => setCopy((copy + by + copies) % copies)),
      html("rect", { class: "target", x: x - 9, y: 3, width: 18, height: 20, rx: 4 }),
      html("text", { class: "step", x, y: 17 }, sign),
    );
  const half = frame.counted.length * 3.4 + 10;
  const middle = frame.label_width - half - 6;
  return html(
    "g",
    { class: `frame ${frame.kind}`, transform: at(frame), key },
    html(
      "g",
      pressable(`Fold ${title}`, key, () => setCopy(null)),
      html("rect", { class: "target", x: 3, y: 3, width: title.length * 7.4 + 24, height: 20, rx: 4 }),
      html("text", { x: 9, y: 17 }, `− ${title}`),
    ),
    copies > 1 && [
      step("Previous", "‹", -1, middle - half),
      html("text", { class: "step", x: middle, y: 17 }, frame.counted),
      step("Next", "›", 1, middle + half),
    ],
  );
}

function legendOf({ measure, marked, marked_elsewhere, boxes, frames, width, height }, isCut, room) {
  const hasCopies = frames.some((frame) => frame.copies > 1);
  return [
    marked != null &&
    html("strong", {}, `${counted(marked, "node")} highlighted`, isCut && ", from the first rows only"),
    marked_elsewhere && html("span", {}, `${marked_elsewhere.toLocaleString("en")} of them in copies not shown`),
    html("span", {}, html("i", { class: "scale" }), `share of ${measure}`, hasCopies && ", all copies"),
    boxes.some((box) => box.is_kernel) && html("span", {}, html("i", { class: "fused" }), "one kernel"),
    boxes.some((box) => box.is_unknown) && html("span", {}, html("i", { class: "unknown" }), "unknown"),
    (width > room.width || height > room.height) && html("em", {}, "Drag, or press Fit, for the rest"),
  ];
}

// `unfold` takes a part's key and the copy to show: null folds it, and none leaves the choice to the server.
function drawPicture(picture, unfold) {
  const { boxes, frames, arrows, open } = picture;
  const isMarked = new Set(boxes.filter((box) => box.marked || box.key === picture.selected).map(({ key }) => key));
  const isDimmed = ({ source, target }) => picture.marked != null && !(isMarked.has(source) && isMarked.has(target));
  const press = ({ kind, key, node_id, kernel_id }) => () =>
    kind === "node" ? change({ open, node: node_id, kernel: null }) : unfold(key, undefined, kernel_id);
  return [
    frames.map(drawArea),
    arrows.map((arrow) => drawArrow(arrow, isDimmed(arrow))),
    frames.map((frame) => drawTitle(frame, (copy) => unfold(frame.key, copy))),
    boxes.toSorted((a, b) => a.y - b.y || a.x - b.x)
      .map((box) => box.kind === "port" ? drawPort(box) : drawBox(box, picture, press(box))),
  ];
}

const find = (picture, key) => [...picture.boxes, ...picture.frames].find((item) => item.key === key);

// What was pressed stays where it is on the screen, and what is chosen or highlighted comes into view.
function follow(view, before, next, pressed) {
  const anchor = pressed ?? (next.open === before?.open && next.boxes[0]?.key);
  if (before && find(before, anchor) && find(next, anchor)) view.hold(find(before, anchor), find(next, anchor));
  else view.fit(next, true);
  const wanted = find(next, pressed ?? next.selected) ?? next.boxes.find((box) => box.marked);
  if (wanted) view.reveal(wanted);
}

// A click changes `open`, `node` and `kernel` in the URL. `isCut` says that the highlights are not all there are.
export function GraphPane({ question, isCut, onSettled }) {
  const [canvas, own] = [useRef(), useRef({}).current];
  // The first size counts, so that resizing the window folds nothing.
  const [room, setRoom] = useState();
  const { answer: picture, error, isBusy, retry } = useAnswer("graph", room ? changed(question, room) : null);

  useLayoutEffect(() => {
    own.view = viewport(canvas.current, canvas.current.firstChild);
    setRoom({ width: canvas.current.clientWidth, height: canvas.current.clientHeight });
    whenResized(canvas.current.parentElement, () => canvas.current && own.shown && own.view.fit(own.shown, true));
    return own.view.destroy;
  }, []);
  useLayoutEffect(() => {
    if (picture || error) onSettled?.();
    if (!picture) return;
    follow(own.view, own.shown, picture, own.pressed);
    if (own.pressed && document.activeElement === document.body) {
      canvas.current.querySelector(`[data-key="${own.pressed}"]`)?.focus({ preventScroll: true });
    }
    Object.assign(own, { shown: picture, pressed: undefined });
  }, [picture, error]);
  // Paper gets the whole picture.
  useListener(globalThis, "beforeprint", () => {
    if (picture) canvas.current.setAttribute("viewBox", `0 0 ${picture.width} ${picture.height}`);
  });
  useListener(globalThis, "afterprint", () => canvas.current.removeAttribute("viewBox"));

  function unfold(key, copy, kernel) {
    const others = picture.open.split(" ").filter((token) => token && token.split(":")[0] !== key);
    const opened = copy === null ? [] : [copy === undefined ? key : `${key}:${copy}`];
    own.pressed = key;
    change({ open: [...others, ...opened].join(" "), node: null, kernel });
  }

  const onfocusin = ({ target }) => {
    const item = picture && target.matches(":focus-visible") && find(picture, target.dataset.key);
    if (item) own.view.reveal(item);
  };
  const label = "Graph. Arrows pan; + and - zoom.";
  const layer = html("g", {}, picture && drawPicture(picture, unfold));
  return html(
    "div",
    { class: "graph region", "aria-busy": isBusy || undefined },
    html("svg", { ref: canvas, tabindex: 0, role: "group", "aria-label": label, onfocusin }, layer),
    error && failure(error, retry),
    picture &&
      html(
        "div",
        { class: "legend" },
        picture.boxes.length ? legendOf(picture, isCut, room) : "The model has no nodes.",
      ),
    picture && html(
      "div",
      { class: "controls zooming" },
      button("−", () => own.view.zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", () => own.view.zoom(1.25), { "aria-label": "Zoom in", title: "Or Ctrl and scroll" }),
      button("Fit", () => own.view.fit(picture)),
      button("Refold", () => change({ open: null, node: null, kernel: null })),
    ),
  );
}

// A figure on the page.
import { drawFigure, PAPER_PIXELS, whenResized } from "../../report/html/charts.js";
import { html, useLayoutEffect, useListener, useRef, useState } from "./dom.js";
import { drawSketch, eraseSketch } from "./sketch.js";

function drawPlotly(element, figure, { onPoint, ...options }) {
  const note = drawFigure(element, figure, options);
  element.removeAllListeners("plotly_click");
  element.on("plotly_click", ({ points }) => {
    const point = points.find(({ data }) => data.meta);
    if (point) onPoint(point.data.meta, point.pointIndex);
  });
  return note;
}

const PLOTLY = { src: "/plotly.js", draw: drawPlotly, erase: (element) => globalThis.Plotly.purge(element) };
const SKETCH = { src: "/explorer/static/vendor/chart.js-4.6.4/chart.umd.min.js", draw: drawSketch, erase: eraseSketch };

// Late, since no table needs it.
const load = (library) =>
  library.loading ??= new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src: library.src, onload, onerror }));
  }).then(() => library.isLoaded = true, (error) => {
    library.loading = undefined;
    throw error;
  });

// One chart at a time, so that the page answers in between.
let lastTurn = Promise.resolve();
const takeTurn = () => lastTurn = lastTurn.then(() => new Promise((resume) => setTimeout(resume, 16)));

// `onPoint` hears of a click on a point, with its trace's meta and its place in the trace.
export function Chart(props) {
  const [plot, latest] = [useRef(), useRef()];
  const [status, setStatus] = useState("loading");
  const library = props.isSketch ? SKETCH : PLOTLY;
  latest.current = props;

  function draw(fixedWidth) {
    if (!plot.current || !library.isLoaded) return;
    const { figure, height, onNote } = latest.current;
    const onPoint = (meta, place) => latest.current.onPoint?.(meta, place);
    const note = library.draw(plot.current, figure, { height, fixedWidth, onPoint });
    onNote?.(note);
    setStatus("drawn");
  }

  useLayoutEffect(() => {
    load(library).then(() => takeTurn().then(() => draw()), () => setStatus("failed"));
  }, [props.figure]);
  useLayoutEffect(() => {
    const element = plot.current;
    whenResized(element.parentElement, () => draw());
    return () => library.isLoaded && library.erase(element);
  }, []);
  useListener(globalThis, "beforeprint", () => draw(PAPER_PIXELS));
  useListener(globalThis, "afterprint", () => draw());
  return html(
    "div",
    {
      class: "scroll",
      "aria-busy": status === "loading" || undefined,
      style: { minHeight: `${props.height ?? 120}px` },
    },
    status === "failed" && html("p", { class: "note" }, "The chart could not be loaded."),
    html("div", { class: "chart", ref: plot }),
  );
}

// Draws the figures that blocks.py describes, for the report and the explorer. theme.css colours their text and lines.
import { chartText, distinctLabels, elided, pointLabels } from "./labels.js";

// What is left of an A4 or Letter page inside its margins and a card's.
export const PAPER_PIXELS = 670;
const MAX_LABELS = 16;
const MAX_SOLID_POINTS = 100;
const PHONE_PIXELS = 520;
// So that the most rows fit one sheet of paper.
const ROW_PIXELS = 19;
const COLUMN_PIXELS = 26;
const PLAIN_AXIS = { showgrid: false, zeroline: false, ticks: "", ticklabelstandoff: 6 };

const picked = (values, places) => Array.isArray(values) ? places.map((place) => values[place]) : values;
const placesOf = (names, isKept) => [...names.keys()].filter((place) => isKept(names[place]));

function keepPoints(trace, isKept) {
  const places = placesOf(trace.meta.models, isKept);
  for (const key of ["x", "y", "hovertext"]) trace[key] = picked(trace[key], places);
  trace.meta.models = picked(trace.meta.models, places);
  const look = places.length <= MAX_SOLID_POINTS ? { size: 9, opacity: 0.8 } : { size: 6, opacity: 0.5 };
  Object.assign(trace.marker, look, { symbol: picked(trace.marker.symbol, places) });
}

// All the points if they are few, or else those of a Pareto front.
function labelledPoints(traces) {
  const pointsOf = (some) =>
    some.flatMap(({ x, y, meta }) => meta.models.map((model, i) => ({ model, x: x[i], y: y[i] })));
  const fronts = traces.filter(({ meta }) => meta.is_front);
  const frontFirst = [...fronts, ...traces.filter((trace) => !fronts.includes(trace))];
  return [frontFirst, fronts].map(pointsOf).find((points) => points.length <= MAX_LABELS) ?? [];
}

function keepCurves(figure, isKept) {
  const kept = figure.data.filter((trace) => isKept(trace.meta.model));
  figure.data = kept.slice(0, figure.max_curves);
  distinctLabels(figure.data.map((trace) => trace.name), 40).forEach((name, i) =>
    figure.data[i].name = chartText(name)
  );
  return kept.length > figure.data.length ? ` The first ${figure.data.length} of ${kept.length} curves.` : "";
}

// Rows go by position, so that no name is ever read as a number or a date.
function setRows(figure, labels, margins) {
  const ticks = { tickvals: [...labels.keys()], ticktext: labels.map(chartText) };
  figure.layout.yaxis = { ...ticks, range: [labels.length - 0.5, -0.5], ...PLAIN_AXIS };
  figure.layout.height = margins + ROW_PIXELS * labels.length;
}

function keepRows(figure, isKept, width, band) {
  const kept = placesOf(figure.rows, isKept);
  const places = kept.slice(0, figure.max_rows);
  const models = picked(figure.rows, places);
  const labels = distinctLabels(models, Math.min(44, Math.max(18, Math.floor(width / 26))));
  if (figure.columns) {
    const rows = places.map((place, i) => ({ model: models[i], label: labels[i], counts: figure.data[0].z[place] }));
    fillMatrix(figure, rows, width, band);
  } else {
    const isPartial = models.map((model) => figure.partial.includes(model));
    const opacity = isPartial.map((is) => is ? 0.3 : 1);
    setRows(figure, labels.map((label, i) => isPartial[i] ? `${label} (partial)` : label), 90);
    const bars = figure.data.map((bar) => ({ ...bar, x: picked(bar.x, places), customdata: models.map(chartText) }));
    figure.data = bars.filter((bar) => bar.x.some(Boolean));
    for (const bar of figure.data) bar.marker.opacity = opacity;
  }
  return kept.length > places.length ? ` The ${places.length} costliest of ${kept.length.toLocaleString("en")}.` : "";
}

// Columns that do not fit go on in further bands below. On a phone those would be too many, so it scrolls.
function fillMatrix(figure, everyRow, width, band) {
  const left = 32 + 6.6 * Math.max(0, ...everyRow.map(({ label }) => label.length));
  const all = [...figure.columns.keys()].filter((place) => everyRow.some(({ counts }) => counts[place]));
  const perWidth = Math.floor((width - left) / COLUMN_PIXELS);
  figure.bands = width < PHONE_PIXELS ? 1 : Math.max(1, Math.ceil(all.length / perWidth));
  const perBand = Math.ceil(all.length / figure.bands);
  const used = all.slice(band * perBand, (band + 1) * perBand);
  const rows = everyRow.filter(({ counts }) => !band || used.some((place) => counts[place]));
  const headings = picked(figure.columns, used);
  const grid = (of) => rows.map(({ model, counts }) => used.map((place, j) => of(counts[place], model, headings[j])));
  Object.assign(figure.data[0], {
    z: grid((count) => count ? Math.log1p(count) : null),
    zmin: 0,
    zmax: Math.log1p(Math.max(1, ...everyRow.flatMap(({ counts }) => Object.values(counts)))),
    text: grid((count) => String(count ?? "")),
    hovertext: grid((count, model, heading) => `${chartText(model)}<br>${chartText(heading)}: ${count}`),
  });
  // Upright, since a slanted heading would run off the right edge.
  const ticktext = headings.map((heading) => chartText(elided(heading, 24)));
  figure.layout.xaxis = { side: "top", tickangle: -90, tickvals: [...used.keys()], ticktext, ...PLAIN_AXIS };
  const top = 16 + 7.5 * Math.max(0, ...headings.map((heading) => elided(heading, 24).length));
  setRows(figure, rows.map(({ label }) => label), 16 + top);
  figure.layout.margin = { t: top, r: 8, b: 8, l: left - 8 };
  figure.leastWidth = left + COLUMN_PIXELS * used.length;
}

// At least a factor of ten, so that there are labels, and a small difference looks small.
function scaleLogAxis(axis, values) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  if (axis?.type !== "log" || axis.tickvals || !logs.length) return;
  const [low, high] = [Math.min, Math.max].map((pick) => logs.reduce((a, b) => pick(a, b)));
  const margin = Math.max(0.12 * (high - low), (1.1 - (high - low)) / 2);
  axis.range ??= [low - margin, high + margin];
  const decades = axis.range[1] - axis.range[0];
  Object.assign(axis, {
    dtick: decades < 2.2 ? "D2" : Math.ceil(decades / 7),
    minorloglabels: "complete",
    minexponent: 2,
  });
}

// Returns what there is to say about the figure as drawn. `fixedWidth` is for paper, which cannot scroll.
export function drawFigure(chart, given, { isKept = () => true, height = 330, fixedWidth, band = 0 } = {}) {
  const figure = structuredClone(given);
  const width = fixedWidth ?? chart.parentElement.clientWidth;
  const points = figure.data.filter((trace) => trace.meta?.models);
  let note = figure.note ?? "";
  for (const trace of points) keepPoints(trace, isKept);
  if (figure.rows) note += keepRows(figure, isKept, width, band);
  if (figure.max_curves) note += keepCurves(figure, isKept);
  for (const key of "xy") scaleLogAxis(figure.layout[`${key}axis`], figure.data.flatMap((trace) => trace[key] ?? []));

  const axis = (own) => ({
    automargin: true,
    ...own,
    ticklabelstandoff: own?.ticklabelstandoff ?? 3,
    title: { standoff: 8, font: { size: 12 }, ...own?.title },
  });
  const layout = {
    height,
    width: fixedWidth ?? Math.max(width, figure.leastWidth ?? 0),
    margin: { t: 12, r: 20, b: 36, l: 46 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5 },
    legend: {
      orientation: "h",
      x: 0,
      y: 0,
      yref: "container",
      yanchor: "bottom",
      traceorder: "normal",
      maxheight: 0.8,
    },
    hoverlabel: { bgcolor: "#1f2933", bordercolor: "#1f2933", font: { color: "#fff" }, namelength: -1 },
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...figure.layout,
    xaxis: axis(figure.layout.xaxis),
    yaxis: axis(figure.layout.yaxis),
  };
  // On a phone the legend becomes a column, which needs room of its own.
  if (layout.showlegend) layout.height += (width < PHONE_PIXELS ? 20 : 2) * figure.data.length;
  // Plotly has drawn by the time that it returns, which printing relies on.
  globalThis.Plotly.react(chart, figure.data, layout, { displayModeBar: false });
  const named = labelledPoints(points);
  if (named.length) {
    const labels = distinctLabels(named.map(({ model }) => model), width < PHONE_PIXELS ? 18 : 26);
    const annotations = pointLabels(chart, named, labels, "is_front" in points[0].meta);
    globalThis.Plotly.relayout(chart, { annotations });
  }
  while (chart.nextElementSibling) {
    globalThis.Plotly.purge(chart.nextElementSibling);
    chart.nextElementSibling.remove();
  }
  if (band + 1 < figure.bands) {
    chart.after(Object.assign(document.createElement("div"), { className: "chart band" }));
    drawFigure(chart.nextElementSibling, given, { isKept, fixedWidth, band: band + 1 });
  }
  return note;
}

export function whenResized(element, redraw) {
  let width = element.clientWidth;
  new ResizeObserver(() => {
    if (!element.clientWidth || element.clientWidth === width) return;
    width = element.clientWidth;
    requestAnimationFrame(redraw);
  }).observe(element);
}

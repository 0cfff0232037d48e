// Draws a figure of points and lines with Chart.js, for the panels beside a graph. Plotly takes a second to start,
// in which the graph could not be moved.
import { elided, printable } from "../../report/html/labels.js";

const [MAX_NAMED_POINTS, LABEL_GAP] = [8, 7];
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

// The reverse of chartText.
const plain = (text) => text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");

function datasetOf({ x, y, mode, marker = {}, line = {}, fillcolor }) {
  const radius = mode.includes("markers") ? [marker.size ?? 8].flat().map((size) => size / 2) : [0];
  return {
    data: x.map((_, i) => ({ x: x[i], y: y[i] })),
    showLine: mode.includes("lines"),
    stepped: line.shape === "hvh" && "middle",
    borderColor: line.color ?? "#fff8",
    borderWidth: line.width ?? 1,
    fill: Boolean(fillcolor) && "origin",
    backgroundColor: fillcolor ?? marker.color,
    pointRadius: radius,
    pointHoverRadius: radius,
    clip: 8,
  };
}

function scaleOf({ type, title, range }, colors) {
  const isLog = type === "log";
  const [min, max] = range?.map((end) => isLog ? 10 ** end : end) ?? [];
  const callback = (value) => compact.format(value).replace("B", "G");
  return {
    type: isLog ? "logarithmic" : "linear",
    bounds: isLog ? "ticks" : "data",
    min,
    max,
    title: { display: true, text: title.text, color: colors.soft, padding: 0 },
    ticks: { callback, color: colors.soft, maxTicksLimit: 6, maxRotation: 0, includeBounds: false },
    grid: { color: colors.line, tickLength: 4 },
    // Powers of ten alone, if there are enough of them.
    afterBuildTicks: (scale) => {
      const powers = scale.ticks.filter(({ value }) => Number.isInteger(Math.log10(value)));
      if (isLog && powers.length > 1) scale.ticks = powers;
    },
  };
}

// Each goes to the side of its point that has more room.
const labelling = (traces, colors) => ({
  id: "labels",
  afterDatasetsDraw(chart) {
    const { ctx, chartArea } = chart;
    ctx.font = `11px ${colors.font}`;
    traces.forEach(({ text, meta, textfont }, trace) => {
      const names = meta?.models?.length <= MAX_NAMED_POINTS
        ? meta.models.map((name) => printable(elided(name, 18)))
        : [];
      (text?.map(plain) ?? names).forEach((label, i) => {
        const { x, y } = chart.getDatasetMeta(trace).data[i];
        const isLeft = x > (chartArea.left + chartArea.right) / 2;
        Object.assign(ctx, { fillStyle: textfont?.color ?? colors.soft, textAlign: isLeft ? "right" : "left" });
        ctx.fillText(label, x + (isLeft ? -LABEL_GAP : LABEL_GAP), isLeft ? y - 3 : y + 9);
      });
    });
  },
});

export function drawSketch(element, { data, layout }, { height, onPoint }) {
  const style = getComputedStyle(element);
  const colors = {
    soft: style.getPropertyValue("--soft"),
    line: style.getPropertyValue("--line"),
    font: style.fontFamily,
  };
  const canvas = element.firstChild ?? element.appendChild(document.createElement("canvas"));
  const isTelling = ({ datasetIndex }) => Boolean(data[datasetIndex].meta);
  const lines = ({ datasetIndex, dataIndex }) => data[datasetIndex].hovertext[dataIndex].split("<br>").map(plain);
  const onClick = (_, points) => {
    const point = points.find(isTelling);
    if (point) onPoint(data[point.datasetIndex].meta, point.index);
  };
  element.style.height = `${height}px`;
  eraseSketch(element);
  new globalThis.Chart(canvas, {
    type: "scatter",
    data: { datasets: data.map((trace, place) => ({ ...datasetOf(trace), order: -place })) },
    plugins: [labelling(data, colors)],
    options: {
      animation: false,
      maintainAspectRatio: false,
      layout: { padding: { top: 12 } },
      interaction: layout.hovermode === "x" ? { mode: "nearest", axis: "x", intersect: false } : { mode: "nearest" },
      scales: { x: scaleOf(layout.xaxis, colors), y: scaleOf(layout.yaxis, colors) },
      plugins: { legend: false, tooltip: { displayColors: false, filter: isTelling, callbacks: { label: lines } } },
      onClick,
    },
  });
}

export const eraseSketch = (element) => element.firstChild && globalThis.Chart.getChart(element.firstChild)?.destroy();

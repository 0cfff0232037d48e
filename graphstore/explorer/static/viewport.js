// Where a drawing lies in its pane. Panzoom follows the mouse and fingers; this adds the keys, and what to bring in view.

const [LEAST_SCALE, MOST_SCALE] = [0.02, 3];
// Smaller than this, labels cannot be read, so a first view shows the top of the drawing instead of all of it.
const [READING_SCALE, ROOMY_SCALE] = [1, 1.25];
const [MARGIN, DRAG_PIXELS, KEY_PIXELS] = [16, 4, 60];

export function viewport(canvas, layer) {
  const panzoom = globalThis.Panzoom(layer, {
    canvas: true,
    cursor: "grab",
    minScale: LEAST_SCALE,
    maxScale: MOST_SCALE,
    pinchAndPan: true,
    // By default a press would move no focus.
    handleStartEvent: () => {},
    setTransform: (_, { x, y, scale }) => layer.setAttribute("transform", `scale(${scale}) translate(${x} ${y})`),
  });
  const scale = panzoom.getScale;
  const move = (dx, dy) => panzoom.pan(dx / scale(), dy / scale(), { relative: true });

  function zoom(factor) {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    panzoom.zoomToPoint(scale() * factor, { clientX: left + width / 2, clientY: top + height / 2 });
  }

  function fit({ width, height, boxes }, isLegible) {
    const { clientWidth, clientHeight } = canvas;
    const whole = Math.min((clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height, ROOMY_SCALE);
    panzoom.zoom(isLegible ? Math.max(whole, READING_SCALE) : whole);
    // What is too wide is centred on where most of its boxes are.
    const centres = boxes.map((box) => box.x + box.width / 2).sort((a, b) => a - b);
    const centre = width * scale() > clientWidth ? centres[centres.length >> 1] : width / 2;
    panzoom.pan(clientWidth / 2 / scale() - centre, Math.max(MARGIN, (clientHeight - height * scale()) / 2) / scale());
  }

  // Brings the top of a box into view, if it is not there already.
  function reveal(box) {
    const pan = panzoom.getPan();
    const [x, y] = [(pan.x + box.x + box.width / 2) * scale(), (pan.y + box.y) * scale()];
    if (x > 0 && x < canvas.clientWidth && y > 0 && y < canvas.clientHeight - 5 * MARGIN) return;
    move(canvas.clientWidth / 2 - x, canvas.clientHeight / 3 - y);
  }

  // After a new layout, what was at `before` is at `after`, and stays where it was on the screen.
  const hold = (before, after) =>
    panzoom.pan(before.x + before.width / 2 - after.x - after.width / 2, before.y - after.y, { relative: true });

  // The drawing moves with the pointer, so a drag ends on the box where it began. That is no click.
  let pressed;
  canvas.addEventListener("pointerdown", (event) => pressed = event);
  canvas.addEventListener("click", (event) => {
    const distance = pressed && Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY);
    if (distance > DRAG_PIXELS) event.stopPropagation();
    pressed = undefined;
  }, { capture: true });
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (event.ctrlKey || event.metaKey) panzoom.zoomWithWheel(event);
    else move(-event.deltaX, -event.deltaY);
  }, { passive: false });
  canvas.addEventListener("keydown", (event) => {
    const way = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
    const factor = { "+": 1.25, "=": 1.25, "-": 0.8 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(way || factor)) return;
    event.preventDefault();
    if (way) move(way[0] * KEY_PIXELS, way[1] * KEY_PIXELS);
    else zoom(factor);
  });
  return { fit, hold, reveal, zoom, destroy: panzoom.destroy };
}

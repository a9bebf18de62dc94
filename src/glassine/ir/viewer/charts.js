// The timeline and the roofline plot. Their marks stand for boxes of the plan's picture.

const TIMELINE_MARGIN = 12;

class Charts {
  // `onChoose` gets a box, and for a dot all the boxes whose dots lie under the pointer.
  constructor(run, boxes, onChoose) {
    Object.assign(this, { run, boxes, onChoose, chosen: new Set(), from: 0, to: run.seconds, dots: [] });
    this.hottest = largest(boxes.map((box) => box.seconds));
    this.total = boxes.reduce((sum, box) => sum + box.seconds, 0);
    byId("charts").hidden = false;
    byId("window").textContent = `${run.note}; scroll to zoom, drag to move`;
    this.listen();
    new ResizeObserver(() => byId("charts").clientWidth === this.width || this.draw()).observe(byId("charts"));
    this.draw();
  }

  listen() {
    const svg = byId("timeline");
    const across = (pixels) => pixels / (svg.clientWidth - 2 * TIMELINE_MARGIN);
    const fit = () => this.show(0, this.run.seconds);
    const [zoomIn, zoomOut] = [() => this.zoom(1.5), () => this.zoom(1 / 1.5)];
    const [left, right] = [() => this.pan(-0.2), () => this.pan(0.2)];
    byId("timeline-bar").append(...zoomButtons((factor) => this.zoom(factor ** 2), fit));
    onKeys(svg, { ArrowLeft: left, ArrowRight: right, "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: fit });
    onKeys(svg, { a: left, d: right, w: zoomIn, s: zoomOut });
    onDrag(svg, (dx) => this.pan(-across(dx)));
    svg.addEventListener("wheel", (event) => {
      event.preventDefault();
      const { deltaX, deltaY } = event;
      if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) this.pan(across(deltaX || deltaY));
      else this.zoom(Math.exp(-deltaY / 400), across(pointerIn(svg, event).x - TIMELINE_MARGIN));
    });
    byId("roofline").addEventListener("click", (event) => this.pickDot(pointerIn(byId("roofline"), event)));
  }

  draw() {
    this.width = byId("charts").clientWidth;
    this.drawTimeline();
    this.drawRoofline();
    this.mark(this.chosen);
  }

  mark(chosen) {
    this.chosen = chosen;
    for (const element of document.querySelectorAll("[data-box]")) {
      element.classList.toggle("chosen", chosen.has(Number(element.dataset.box)));
    }
    for (const dot of document.querySelectorAll(".dot.chosen")) dot.parentNode.append(dot);
  }

  // Move a zoomed timeline to the chosen steps, unless it shows one of them.
  follow() {
    const spans = this.run.spans.filter(([number]) => this.chosen.has(number));
    if (!spans.length || spans.some(([, , start, end]) => end >= this.from && start <= this.to)) return;
    this.show(spans[0][2] - (this.to - this.from) / 4, this.to - this.from);
  }

  // The one figure for a box's time, wherever it is shown.
  timeOf({ seconds }) {
    return `${duration(seconds)}, ${((100 * seconds) / this.total).toFixed(1)}%`;
  }

  // That figure, and what it measures.
  explain(item, isEnclosing) {
    const median = `Median of ${counted(this.run.runs, "run")}${isEnclosing ? ", without the steps inside" : ""}`;
    return `${median}: ${this.timeOf(item)} of all steps' time`;
  }

  // What the details say of a step's time. Its bars come from one run, so they differ from the median.
  timesOf(number) {
    const spans = this.run.spans.filter((span) => span[0] === number);
    const seconds = spans.reduce((sum, [, , start, end]) => sum + end - start, 0);
    const bars = spans.length > 1 ? `Its ${counted(spans.length, "bar")} together` : "Its bar";
    const isEnclosing = this.run.enclosing.includes(number);
    const lines = [this.explain(this.boxes[number], isEnclosing), this.explainBar(bars, seconds, isEnclosing)];
    return lines.slice(0, spans.length ? 2 : 1);
  }

  explainBar(subject, seconds, isEnclosing) {
    return `${subject}, in the timeline's one run${isEnclosing ? ", with the steps inside" : ""}: ${duration(seconds)}`;
  }

  markOf(name, attributes, number, hint) {
    const box = this.boxes[number];
    const title = [box.name, this.explain(box, this.run.enclosing.includes(number)), hint].join("\n");
    return shape(name, { ...attributes, style: heat(box.seconds, this.hottest), "data-box": number }, shape("title", {}, title));
  }

  // Each click on a heap of dots takes the next one.
  pickDot({ x, y }) {
    const distance = (dot) => Math.hypot(dot.cx - x, dot.cy - y);
    const heap = this.dots.filter((dot) => distance(dot) <= dot.r + 3).sort((a, b) => distance(a) - distance(b));
    const numbers = heap.map((dot) => dot.number);
    const at = this.chosen.size === 1 ? numbers.findIndex((number) => this.chosen.has(number)) : -1;
    if (numbers.length) this.onChoose(numbers[(at + 1) % numbers.length], numbers);
  }

  show(from, length) {
    this.from = clamp(from, 0, Math.max(this.run.seconds - length, 0));
    this.to = this.from + length;
    this.drawTimeline();
    this.mark(this.chosen);
  }

  // Both take shares of the timeline's width.
  pan(share) {
    this.show(this.from + share * (this.to - this.from), this.to - this.from);
  }

  zoom(factor, share = 0.5) {
    const length = clamp((this.to - this.from) / factor, this.run.seconds / 1e4, this.run.seconds);
    this.show(this.from + share * (this.to - this.from - length), length);
  }

  drawTimeline() {
    const svg = byId("timeline");
    const { width, height } = svg.getBoundingClientRect();
    if (!width) return;
    const length = this.to - this.from;
    const x = (seconds) => TIMELINE_MARGIN + ((width - 2 * TIMELINE_MARGIN) * (seconds - this.from)) / length;
    const lane = (height - 28) / (1 + largest(this.run.spans.map((span) => span[1])));
    const marks = document.createDocumentFragment();
    for (const share of [0, 0.25, 0.5, 0.75, 1]) {
      const time = this.from + share * (this.to - this.from);
      const anchor = share === 0 ? "start" : share === 1 ? "end" : "middle";
      const place = { x: x(time), y: height - 8, class: "faint", "text-anchor": anchor };
      marks.append(shape("text", place, duration(time, length)));
    }
    const enclosing = new Map(); // for each lane, the ends of the branches and loops that are still running
    for (const [number, row, start, end] of this.run.spans) {
      const ends = (enclosing.get(row) ?? []).filter((other) => other > start);
      enclosing.set(row, [...ends, end]);
      if (end < this.from || start > this.to) continue;
      const inset = Math.min(12 * ends.length, lane / 2);
      const [left, right] = [Math.max(x(start), -2), Math.min(x(end), width + 2)];
      const bar = { x: left, y: row * lane + inset + 2, width: Math.max(right - left, 1), height: lane - inset - 2 };
      const hint = this.explainBar("This bar", end - start, this.run.enclosing.includes(number));
      marks.append(this.markOf("rect", { ...bar, class: "span", onclick: () => this.onChoose(number) }, number, hint));
    }
    svg.replaceChildren(marks);
  }

  drawRoofline() {
    const svg = byId("roofline");
    const { width, height } = svg.getBoundingClientRect();
    if (!width) return;
    const { peaks, bandwidth, points } = this.run;
    const top = Math.log10(Math.max(...Object.values(peaks), largest(points.map((point) => point[2])))) + 0.4;
    const x = (intensity) => 44 + ((width - 64) * (clamp(Math.log10(intensity), -1, 3) + 1)) / 4;
    const y = (speed) => 4 + ((height - 28) * clamp(top - Math.log10(speed), 0, 3.5)) / 3.5;
    const label = (at, anchor, text) => shape("text", { ...at, class: "faint", "text-anchor": anchor }, text);
    const marks = [];
    for (let power = -1; power <= 3; power++) {
      const at = x(10 ** power);
      marks.push(shape("line", { x1: at, x2: at, y1: 4, y2: height - 24, class: "grid" }));
      marks.push(label({ x: at, y: height - 8 }, "middle", `${10 ** power}`));
    }
    for (let power = Math.ceil(top - 3.5); power < top - 0.1; power++) {
      const at = y(10 ** power);
      marks.push(shape("line", { x1: 44, x2: width - 20, y1: at, y2: at, class: "grid" }));
      marks.push(label({ x: 38, y: at + 4 }, "end", `${Number((10 ** power).toPrecision(1))}`));
    }
    for (const [units, peak] of Object.entries(peaks)) {
      const roof = [0.1, peak / bandwidth, 1000].map((at) => `${x(at)},${y(Math.min(peak, at * bandwidth))}`);
      marks.push(shape("polyline", { points: roof.join(" "), class: "roof" }));
      marks.push(label({ x: width - 24, y: y(peak) - 4 }, "end", `peak ${peak.toFixed(0)} in ${units}`));
    }
    this.dots = points.map(([number, intensity, speed]) => {
      const dot = { cx: x(intensity), cy: y(speed), r: 2 + 4 * Math.sqrt(this.boxes[number].seconds / this.hottest) };
      const hint = `${speed.toFixed(1)} GFLOP/s at ${intensity.toFixed(1)} FLOP per byte`;
      marks.push(this.markOf("circle", { ...dot, class: "dot" }, number, hint));
      return { ...dot, number };
    });
    marks.push(label({ x: 50, y: 14 }, "start", `memory ${bandwidth.toFixed(0)} GB/s`));
    svg.replaceChildren(...marks);
  }
}

// The timeline and the roofline plot. Their marks stand for boxes of the plan's picture.

class Charts {
  constructor(run, boxes, onChoose) {
    Object.assign(this, { run, boxes, onChoose, chosen: new Set(), from: 0, to: run.seconds });
    this.hottest = largest(boxes.map((box) => box.seconds));
    byId("charts").hidden = false;
    byId("timeline").addEventListener("wheel", (event) => this.zoom(event));
    addEventListener("resize", () => this.draw());
    this.draw();
  }

  draw() {
    this.drawTimeline();
    this.drawRoofline();
    this.mark(this.chosen);
  }

  mark(chosen) {
    this.chosen = chosen;
    for (const element of document.querySelectorAll("[data-box]")) {
      element.classList.toggle("chosen", chosen.has(Number(element.dataset.box)));
    }
  }

  markOf(name, style, number, geometry, hint) {
    const box = this.boxes[number];
    const common = { class: style, style: heat(box.seconds, this.hottest), onclick: () => this.onChoose(number) };
    return shape(name, { ...geometry, ...common, "data-box": number }, shape("title", {}, `${box.name}\n${hint}`));
  }

  zoom(event) {
    event.preventDefault();
    const share = event.offsetX / byId("timeline").clientWidth;
    const whole = this.run.seconds;
    const length = clamp((this.to - this.from) * Math.exp(event.deltaY / 400), whole / 1e4, whole);
    this.from = clamp(this.from + share * (this.to - this.from - length), 0, whole - length);
    this.to = this.from + length;
    this.drawTimeline();
    this.mark(this.chosen);
  }

  drawTimeline() {
    const svg = byId("timeline");
    const { width, height } = svg.getBoundingClientRect();
    const x = (seconds) => 12 + ((width - 24) * (seconds - this.from)) / (this.to - this.from);
    const lane = (height - 28) / (1 + largest(this.run.spans.map((span) => span[1])));
    const marks = document.createDocumentFragment();
    for (const share of [0, 0.25, 0.5, 0.75, 1]) {
      const time = this.from + share * (this.to - this.from);
      const anchor = share === 0 ? "start" : share === 1 ? "end" : "middle";
      marks.append(shape("text", { x: x(time), y: height - 8, class: "faint", "text-anchor": anchor }, duration(time)));
    }
    const enclosing = new Map(); // for each lane, the ends of the branches and loops that are still running
    for (const [number, row, start, end] of this.run.spans) {
      const ends = (enclosing.get(row) ?? []).filter((other) => other > start);
      enclosing.set(row, [...ends, end]);
      if (end < this.from || start > this.to) continue;
      const inset = Math.min(12 * ends.length, lane / 2);
      const geometry = { x: x(start), y: row * lane + inset + 2, width: x(end) - x(start), height: lane - inset - 2 };
      marks.append(this.markOf("rect", "span", number, geometry, duration(end - start)));
    }
    svg.replaceChildren(marks);
    byId("window").textContent = `${this.run.note}; scroll to zoom`;
  }

  drawRoofline() {
    const svg = byId("roofline");
    const { width, height } = svg.getBoundingClientRect();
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
    for (const [number, intensity, speed] of points) {
      const r = 2 + 4 * Math.sqrt(this.boxes[number].seconds / this.hottest);
      const hint = `${speed.toFixed(1)} GFLOP/s at ${intensity.toFixed(1)} FLOP per byte`;
      marks.push(this.markOf("circle", "dot", number, { cx: x(intensity), cy: y(speed), r }, hint));
    }
    marks.push(label({ x: 50, y: 14 }, "start", `memory ${bandwidth.toFixed(0)} GB/s`));
    svg.replaceChildren(...marks);
  }
}

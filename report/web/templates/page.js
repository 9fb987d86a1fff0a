// Sorts tables, shows the values of charts, and marks the tables that scroll sideways.
// All state is keyed by element id, and is applied again when the live page dispatches "report-updated".
"use strict";
(() => {
  const NEAR_POINT_PIXELS = 8;
  const collator = new Intl.Collator(undefined, { numeric: true });
  /** The sorted column and its direction, by table id. */
  const sortOrders = new Map();
  /** The chart's id and the indices of the series and the point whose values are displayed, or null. */
  let selection = null;
  /** A screen reader announces changes only in an element that stays on the page. */
  const announcer = Object.assign(createElement("div", "announcer"), { role: "status" });

  function createElement(tag, className, text = "") {
    return Object.assign(document.createElement(tag), { className, textContent: text });
  }

  /** Returns a number if the column has one in `group`, which is a row or a tbody. A range gives its low end. */
  function getSortKey(group, columnIndex) {
    const cells = [...(group.rows ?? [group])].map((row) => row.cells[columnIndex]);
    const texts = cells.map((cell) => cell?.dataset.sort ?? cell?.textContent.trim() ?? "");
    const text = texts.find((candidate) => candidate && candidate !== "-");
    const number = /^(?:about )?([+-]?[\d,.]+)(?!-\d\d-)/.exec(text ?? "");
    return number && columnIndex > 0 ? parseFloat(number[1].replaceAll(",", "")) : text;
  }

  function compareKeys(first, second, sign) {
    if (first === undefined || second === undefined) return (first === undefined) - (second === undefined);
    const areNumbers = typeof first === "number" && typeof second === "number";
    return sign * (areNumbers ? first - second : collator.compare(first, second));
  }

  function sortTable(table) {
    const { columnIndex, direction } = sortOrders.get(table.id);
    const groups = [...(table.matches(".metrics") ? table.tBodies : table.tBodies[0].rows)];
    const keys = new Map(groups.map((group) => [group, getSortKey(group, columnIndex)]));
    const sign = direction === "ascending" ? 1 : -1;
    const sortedGroups = groups.toSorted((first, second) => compareKeys(keys.get(first), keys.get(second), sign));
    if (sortedGroups.some((group, index) => group !== groups[index])) groups[0].parentNode.append(...sortedGroups);
    for (const header of table.tHead.rows[0].cells) header.ariaSort = header.cellIndex === columnIndex ? direction : null;
  }

  function toggleSortOrder(header) {
    const table = header.closest("table");
    const firstDirection = header.cellIndex === 0 ? "ascending" : "descending";
    const direction = { ascending: "descending", descending: "ascending" }[header.ariaSort] ?? firstDirection;
    sortOrders.set(table.id, { columnIndex: header.cellIndex, direction });
    sortTable(table);
  }

  function updateScrollHints() {
    for (const scroller of document.querySelectorAll(".scrollable")) {
      const hiddenWidth = scroller.scrollWidth - scroller.clientWidth;
      scroller.parentNode.classList.toggle("overflows", hiddenWidth > 1);
      scroller.parentNode.classList.toggle("has-more", hiddenWidth - scroller.scrollLeft > 1);
    }
  }

  /** Returns a chart's points by series. `left` and `top` are pixels from the corner of the plot's SVG. */
  function readPoints(chart) {
    const plot = chart.querySelector(".plot");
    const { width, height } = plot.querySelector("svg").getBoundingClientRect();
    return JSON.parse(plot.dataset.series).map(({ label, isLabeled, points }, seriesIndex) =>
      points.map(([x, y, xText, text], pointIndex) => {
        const position = { left: (x * width) / 100, top: (y * height) / 100 };
        return { ...position, seriesIndex, pointIndex, xText, isLabeled, text: isLabeled ? text : `${label}: ${text}` };
      }),
    );
  }

  function getDistance(first, second) {
    return Math.hypot(first.left - second.left, first.top - second.top);
  }

  function findNearestPoint(points, target) {
    return points.reduce((best, point) => (getDistance(point, target) < getDistance(best, target) ? point : best));
  }

  /** Lists `selected`, with every point at the same x and every labeled point that it could hide. */
  function createReadout(chart, points, selected) {
    const readout = createElement("div", "readout");
    const [, xName, xUnit] = /^(.*?)( \(.*\))?$/.exec(chart.querySelector(".x-axis").textContent);
    readout.append(createElement("p", "readout-heading", `${xName}${xUnit?.includes("%") ? "" : (xUnit ?? "")}: ${selected.xText}`));
    const groups = chart.querySelectorAll(".plot g");
    const isNear = (point) => point.isLabeled && getDistance(point, selected) < NEAR_POINT_PIXELS;
    const listedPoints = points.filter((point) => point.xText === selected.xText || isNear(point));
    for (const point of listedPoints.sort((first, second) => first.top - second.top)) {
      const line = createElement("p", point === selected ? "selected" : "", point.text);
      line.prepend(createElement("i", groups[point.seriesIndex].classList[0]));
      readout.append(line);
    }
    return readout;
  }

  function renderSelection() {
    for (const element of document.querySelectorAll(".overlay")) element.remove();
    for (const element of document.querySelectorAll(".plot g.selected")) element.classList.remove("selected");
    const chart = selection && document.getElementById(selection.chartId);
    const series = chart ? readPoints(chart) : [];
    const selected = series[selection?.seriesIndex]?.[selection.pointIndex];
    if (!selected) return;
    const plot = chart.querySelector(".plot");
    const overlay = createElement("div", "overlay");
    overlay.dataset.client = "";
    overlay.style.cssText = `--left:${selected.left}px;--top:${selected.top}px`;
    overlay.classList.toggle("on-left", selected.left > plot.querySelector("svg").clientWidth / 2);
    overlay.append(createReadout(chart, series.flat(), selected));
    plot.append(overlay);
    plot.querySelectorAll("g")[selected.seriesIndex].classList.add("selected");
  }

  function selectPoint(chart, point) {
    selection = point && { chartId: chart.id, seriesIndex: point.seriesIndex, pointIndex: point.pointIndex };
    announcer.textContent = point ? `${point.xText}, ${point.text}` : "";
    renderSelection();
  }

  function handlePointer(event) {
    const chart = event.target.closest?.(".plot")?.closest(".chart");
    if (chart) {
      const { left, top } = chart.querySelector(".plot svg").getBoundingClientRect();
      const target = { left: event.clientX - left, top: event.clientY - top };
      selectPoint(chart, findNearestPoint(readPoints(chart).flat(), target));
    } else if (selection) {
      const isPinned = document.activeElement.closest(".chart")?.id === selection.chartId;
      if (event.type === "pointerdown" || !isPinned) selectPoint(null, null);
    }
  }

  function handleKey(event) {
    if (event.key === "Escape") return selectPoint(null, null);
    const chart = event.target.closest(".chart");
    if (!chart || !/^(Arrow|Home|End)/.test(event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const series = readPoints(chart);
    const current = selection?.chartId === chart.id && series[selection.seriesIndex]?.[selection.pointIndex];
    if (!current) return selectPoint(chart, series[0][0]);
    const points = series[current.seriesIndex];
    const seriesStep = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (seriesStep) {
      const nextPoints = series.at((current.seriesIndex + seriesStep) % series.length);
      const flatten = (point) => ({ ...point, top: 0 });
      return selectPoint(chart, findNearestPoint(nextPoints.map(flatten), flatten(current)));
    }
    const indices = { ArrowLeft: current.pointIndex - 1, ArrowRight: current.pointIndex + 1, Home: 0, End: points.length - 1 };
    selectPoint(chart, points[indices[event.key]] ?? current);
  }

  function handleClick({ target }) {
    const header = target.closest("thead button")?.parentNode;
    if (header) toggleSortOrder(header);
    const legendButton = target.closest(".legend button");
    if (legendButton) {
      const chart = legendButton.closest(".chart");
      legendButton.focus();
      selectPoint(chart, readPoints(chart)[legendButton.dataset.seriesIndex].at(-1));
    }
  }

  function handleFocus({ target }) {
    const chart = target.closest(".chart");
    if (selection && selection.chartId !== chart?.id) selectPoint(null, null);
    if (!selection && target.matches(".plot:focus-visible")) selectPoint(chart, readPoints(chart)[0][0]);
  }

  function applyState() {
    for (const tableId of sortOrders.keys()) {
      const table = document.getElementById(tableId);
      if (table) sortTable(table);
    }
    updateScrollHints();
    renderSelection();
  }

  document.addEventListener("click", handleClick);
  document.addEventListener("keydown", handleKey);
  document.addEventListener("focusin", handleFocus);
  for (const type of ["pointerdown", "pointermove"]) document.addEventListener(type, handlePointer);
  // These two events do not bubble.
  for (const type of ["scroll", "toggle"]) {
    document.addEventListener(type, ({ target }) => target !== document && updateScrollHints(), true);
  }
  document.addEventListener("DOMContentLoaded", () => document.body.append(announcer));
  for (const type of ["DOMContentLoaded", "report-updated"]) document.addEventListener(type, applyState);
  window.addEventListener("resize", applyState);
})();

// SVG charts. Their coordinates are percentages, so they fit any width and their text keeps its size.

import { h, svg } from "./dom.js";
import { formatAxisDollars, getDateRange, formatDollars, getFraction, formatShortDate, sumBy } from "./format.js";
import { renderTable } from "./table.js";
import { renderName } from "./ui.js";

const SERIES_COLOR_COUNT = 5;
const formatPercent = (fraction) => `${(fraction * 100).toFixed(3)}%`;

/** Renders a bar of `[className, amount]` segments. It is `aria-hidden`, since adjacent text has the values. */
export function renderMeter(total, segments, tone) {
  let filledFraction = 0;
  const renderSegment = ([className, amount]) => {
    const start = filledFraction;
    const width = Math.min(1 - filledFraction, Math.max(getFraction(amount, total), 0.006));
    filledFraction += width;
    const geometry = { x: formatPercent(start), width: formatPercent(width), height: "100%" };
    return [svg("rect", { class: className, ...geometry }), className === "bounded" && svg("rect.hatch", geometry)];
  };
  return svg(
    "svg.meter",
    { class: tone, "aria-hidden": "true" },
    segments.filter(([, amount]) => Number(amount) > 0).map(renderSegment),
  );
}

export function renderMoneyMeter(total, { spent_usd, bounded_usd = 0, held_usd }, tone) {
  return renderMeter(
    total,
    [
      ["spent", spent_usd - bounded_usd],
      ["bounded", bounded_usd],
      ["held", held_usd],
    ],
    tone,
  );
}

export function renderLegend(entries) {
  return h(
    "ul.legend",
    entries.map(([className, label]) => h("li", renderMeter(1, [[className, 1]]), label)),
  );
}

/** Renders a list in which each row has a label and a value above its bar. */
export function renderRanking(rows) {
  const renderRow = ({ key, label, displayValue, bar }) =>
    h("li", { "data-key": key }, h(".space-between", h("span", label), h("strong", displayValue)), bar);
  return h("ol.ranking", rows.map(renderRow));
}

/** Returns five evenly spaced round tick values, from 0 to at least `maxValue`. */
function computeTicks(maxValue) {
  const magnitude = 10 ** Math.floor(Math.log10(maxValue / 4));
  const step =
    magnitude *
    [1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10].find((multiplier) => multiplier * magnitude * 4 >= maxValue * 0.9999);
  return [0, 1, 2, 3, 4].map((index) => index * step);
}

/** Returns one series for each of the highest-spend models, and one that combines all other models. */
function buildSeries(rows) {
  const sumSpend = (groupRows) => sumBy(groupRows, (row) => row.spent_usd);
  const models = [...Map.groupBy(rows, (row) => row.model)].sort(
    ([, rowsA], [, rowsB]) => sumSpend(rowsB) - sumSpend(rowsA),
  );
  const otherRows = models.splice(SERIES_COLOR_COUNT).flatMap(([, groupRows]) => groupRows);
  return [...models, ...(otherRows.length > 0 ? [["Other models", otherRows]] : [])].map(([name, groupRows], index) => {
    const rowsByDate = Map.groupBy(groupRows, (row) => row.date);
    return { name, className: `series-${index}`, getSpend: (date) => sumSpend(rowsByDate.get(date) ?? []) };
  });
}

/** Renders daily spend, stacked by model, from the rows of `/admin/days`. Returns null if nothing was spent. */
export function renderDailyChart(rows, firstDate, lastDate) {
  const dates = getDateRange(firstDate, lastDate);
  const series = buildSeries(rows.filter((row) => Number(row.spent_usd) > 0));
  const getDailyTotal = (date) => sumBy(series, (modelSeries) => modelSeries.getSpend(date));
  const maxValue = Math.max(...dates.map(getDailyTotal));
  if (maxValue === 0) return null;
  const ticks = computeTicks(maxValue);
  const columnWidth = 1 / dates.length;
  const getHeight = (amount) => amount / ticks.at(-1);
  const barWidth = Math.min(columnWidth * 0.7, 0.08);

  const renderGridLine = (amount) => {
    const y = formatPercent(1 - getHeight(amount));
    return [svg("line", { x2: "100%", y1: y, y2: y }), svg("text.tick-label", { x: -8, y }, formatAxisDollars(amount))];
  };
  const renderColumn = (date, index) => {
    let stackTop = 1;
    const centerX = (index + 0.5) * columnWidth;
    const activeSeries = series.filter((modelSeries) => modelSeries.getSpend(date) > 0);
    const renderBar = ({ className, getSpend }) => {
      stackTop -= getHeight(getSpend(date));
      return svg("rect", {
        class: className,
        x: formatPercent(centerX - barWidth / 2),
        width: formatPercent(barWidth),
        y: formatPercent(stackTop),
        height: formatPercent(getHeight(getSpend(date))),
      });
    };
    const tooltipLines = [
      `${formatShortDate(date)}: ${formatDollars(getDailyTotal(date))}`,
      ...activeSeries.map((modelSeries) => `${modelSeries.name}: ${formatDollars(modelSeries.getSpend(date))}`),
    ];
    const isLabelled = (dates.length - 1 - index) % Math.ceil(dates.length / 5) === 0;
    return svg(
      "g",
      svg("title", tooltipLines.join("\n")),
      svg("rect.hover-area", {
        x: formatPercent(index * columnWidth),
        width: formatPercent(columnWidth),
        height: "100%",
      }),
      activeSeries.map(renderBar),
      isLabelled && svg("text.date", { x: formatPercent(centerX), y: "100%", dy: 20 }, formatShortDate(date)),
    );
  };

  const label = `Spend by day from ${formatShortDate(firstDate)} to ${formatShortDate(lastDate)}. The highest daily spend was ${formatDollars(maxValue)}.`;
  const columns = [
    ["Day", formatShortDate],
    ...series.map((modelSeries) => [modelSeries.name, (date) => formatDollars(modelSeries.getSpend(date)), "number"]),
    ["Total", (date) => formatDollars(getDailyTotal(date)), "number"],
  ];
  return h(
    ".chart",
    h(".plot", svg("svg", { role: "img", "aria-label": label }, ticks.map(renderGridLine), dates.map(renderColumn))),
    renderLegend(series.map((modelSeries) => [modelSeries.className, renderName(modelSeries.name)])),
    h(
      "details",
      h("summary", "Show as a table"),
      renderTable("Spend by day", columns, dates.filter(getDailyTotal).reverse()),
    ),
  );
}

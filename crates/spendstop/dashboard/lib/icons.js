// Line icons on a 24-unit grid. Each is next to a text label, so all are hidden from screen readers.

import { svg } from "./dom.js";

const CIRCLE_PATH = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18z";

const ICON_PATHS = {
  overview: "M4 4h7v9H4zM15 4h5v5h-5zM15 13h5v7h-5zM4 17h7v3H4z",
  spend: "M4 4v16h16M9 16v-4M13.5 16V7M18 16v-6",
  refusals: "M12 3l8 3v6c0 4-3 7.5-8 9-5-1.5-8-5-8-9V6zM9 12h6",
  alerts: "M6 10a6 6 0 0 1 12 0v4l2 3H4l2-3zM10 20.5h4",
  runs: "M4 3h6v5H4zM14 9h6v4h-6zM14 17h6v4h-6zM7 8v11h7M7 11h7",
  calls: "M9 6h11M9 12h11M9 18h11M4 6h1M4 12h1M4 18h1",
  keys: "M8 12a4 4 0 1 0 0 8 4 4 0 0 0 0-8zM11 13l9-9M16.5 7.5l3 3",
  tenants: "M5 21V4h10v17M15 10h4v11M3 21h18M9 8h2M9 12h2M9 16h2",
  audit: "M6 3h8l5 5v13H6zM14 3v5h5M10 13h5M10 17h5",
  status: "M3 12h4l3-7 4 14 3-7h4",
  success: `${CIRCLE_PATH}M8.5 12.5l2.5 2.5 4.5-5`,
  warning: "M12 4l9 16H3zM12 10v4M12 17v.1",
  error: `${CIRCLE_PATH}M12 8v5M12 16v.1`,
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM16 16l5 5",
  add: "M12 5v14M5 12h14",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  theme: "M20 14A8.5 8.5 0 1 1 10 4a7 7 0 0 0 10 10z",
  logout: "M10 4H5v16h5M15 8l4 4-4 4M19 12H10",
  menu: "M4 7h16M4 12h16M4 17h16",
  child: "M8 4v9h10",
};

export const renderIcon = (name) =>
  svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICON_PATHS[name] }));

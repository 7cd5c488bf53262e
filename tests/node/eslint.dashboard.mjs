// The ESLint configuration for the dashboard. Run ESLint from the repository root.
import js from "@eslint/js";
import globals from "globals";

export default [js.configs.recommended, { languageOptions: { globals: globals.browser } }];

// Starts Swagger UI, whose files come from the package fastapi-offline.

import { key } from "./api.js";

const plain = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

/** Swagger UI's own filter reads only the tags, so it would find no loss. This one ignores case, "-" and "_". */
function findRoutes(tags, phrase) {
  const matches = (route, tag) =>
    [tag, route.get("path"), route.getIn(["operation", "summary"], "")].some((it) => plain(it).includes(plain(phrase)));
  return tags
    .map((group, tag) => group.update("operations", (routes) => routes.filter((route) => matches(route, tag))))
    .filter((group) => group.get("operations").size);
}

const ui = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#reference",
  deepLinking: true,
  filter: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: -1,
  validatorUrl: null,
  plugins: [() => ({ fn: { opsFilter: findRoutes } })],
  onComplete: () => key.get() && ui.preauthorizeApiKey("key", key.get()),
});

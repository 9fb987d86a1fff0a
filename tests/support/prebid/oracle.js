// Reads [{config, requests, pageConfig}] as JSON from standard input. For each case, it writes the floor that Prebid.js
// assigns to each request, or null if Prebid.js rejects the floors data.
const { buildSync } = require("esbuild");
const { JSDOM } = require("jsdom");

const [bundle] = buildSync({
  entryPoints: [`${__dirname}/node_modules/prebid.js/dist/src/modules/priceFloors.js`],
  bundle: true,
  write: false,
  globalName: "floors",
  logLevel: "error",
}).outputFiles;
const { window } = new JSDOM("", { url: "https://example.com", runScripts: "outside-only" });
Object.assign(window, { fetch, Request, Headers });
window.input = require("fs").readFileSync(0, "utf8");

const floorsJson = window.eval(`${bundle.text};
  // There is no real page from which to look up the domain and the GPT slot, so each request supplies them.
  floors.fieldMatchingFunctions.domain = (request) => request.domain;
  floors.fieldMatchingFunctions.gptSlot = (request) => request.gptSlot;
  JSON.stringify(JSON.parse(input).map(({ config, requests, pageConfig }) => {
    // pageConfig is JavaScript source for further properties of the floors object.
    if (pageConfig) floors.handleSetFloorsConfig(eval("({" + pageConfig + "})"));
    if (!floors.isFloorsDataValid(JSON.parse(JSON.stringify(config.data)))) return null;
    floors.handleSetFloorsConfig(config);
    return requests.map((request) => {
      window.floorFields = request;
      const { data } = floors.createFloorsDataForAuction([], "auction");
      const bid = { mediaType: request.mediaType, size: request.size && request.size.split("x").map(Number) };
      const match = floors.getFirstMatchingFloor(data, request, bid);
      // A null rule means no floor, as it does in Prebid's getFloor and in its floor enforcement.
      return match.floorRuleValue === null ? 0 : match.matchingFloor || 0;
    });
  }))`);
process.stdout.write(floorsJson, () => process.exit());

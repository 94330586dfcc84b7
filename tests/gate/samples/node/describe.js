const { describe } = require("node:test");

describe("shelf", () => {
  throw new Error("no shelf");
});

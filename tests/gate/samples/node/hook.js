const assert = require("assert");
const { before, describe, it } = require("node:test");

describe("stock", () => {
  before(() => { throw new Error("no database"); });
  it("counts", () => assert.equal(1, 1));
});

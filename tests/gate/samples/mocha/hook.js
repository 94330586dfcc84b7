const assert = require("assert");

describe("stock", () => {
  before(() => { throw new Error("no database"); });
  it("counts", () => assert.equal(1, 1));
});

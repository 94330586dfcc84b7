const assert = require("assert");

describe("view", () => {
  it("renders", () => assert.equal(1, 2));
});

describe("messy", () => {
  after(() => { throw new Error("left open"); });
  it("counts", () => assert.equal(1, 1));
});

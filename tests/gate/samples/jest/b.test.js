describe("view", () => {
  test("renders", () => expect(1).toBe(2));
});

describe("messy", () => {
  afterEach(() => { throw new Error("left open"); });
  test("fails twice", () => expect(1).toBe(2));
});

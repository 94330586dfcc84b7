const add: (a: number) => void = (a: string) => {};
const total: number = "x";

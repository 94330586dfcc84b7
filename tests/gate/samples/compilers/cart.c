void total(void) {
  a = 1;
  b = 2;
  c = 3;
}

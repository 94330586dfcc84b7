class Cart {
    int x = a;
    int y = b;
    int z = c;
}

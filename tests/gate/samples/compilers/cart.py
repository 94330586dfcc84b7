import absent
import stock

a: int = "x"
b: int = "x"
print(absent, stock)

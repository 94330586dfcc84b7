import absent

a: int = "x"
b: int = "x"
print(absent)

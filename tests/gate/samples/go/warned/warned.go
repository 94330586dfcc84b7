package warned

import "fmt"

func Show() { fmt.Printf("%d\n", "x") }

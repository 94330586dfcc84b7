package broken

import "testing"

func TestTotal(t *testing.T) { t.Log(totl) }

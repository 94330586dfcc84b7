package cart

import (
	"os"
	"testing"
)

func failOnce(t *testing.T, marker string) {
	if os.Mkdir(marker, 0o700) == nil {
		t.Error("first try")
	}
}

func TestFlaky(t *testing.T) { failOnce(t, "flaky") }

func TestSkipped(t *testing.T) { t.Skip("later") }

func TestTax(t *testing.T) {
	t.Run("full", func(t *testing.T) { failOnce(t, "full") })
	t.Run("reduced", func(t *testing.T) { t.Error("wrong rate") })
}

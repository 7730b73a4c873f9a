// Package printable keeps text from files, the environment and peers from steering a terminal.
package printable

import (
	"strconv"
	"strings"
)

// Text spells out what a terminal would act on or hide.
func Text(text string) string {
	var b strings.Builder
	for _, c := range text {
		if strconv.IsPrint(c) {
			b.WriteRune(c)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		}
	}
	return b.String()
}

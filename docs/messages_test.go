package docs_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// gap stands for a part of a message that varies.
const gap = "…"

var (
	verb        = regexp.MustCompile(`%(\[\d\])?[-+#\d.]*[a-zA-Z]`)
	placeholder = regexp.MustCompile(`<[^<> ]+>`)
	quoted      = regexp.MustCompile("`([^`]+)`")
)

// wording returns the text of a literal, a sum of texts or a call of fmt.Sprintf.
func wording(node ast.Node) string {
	switch node := node.(type) {
	case *ast.BasicLit:
		if text, err := strconv.Unquote(node.Value); err == nil && node.Kind == token.STRING {
			return verb.ReplaceAllString(text, gap)
		}
	case *ast.BinaryExpr:
		if node.Op == token.ADD {
			return wording(node.X) + wording(node.Y)
		}
	case *ast.CallExpr:
		if calls(node, "Sprintf") {
			return wording(node.Args[0])
		}
	}
	return gap
}

func calls(call *ast.CallExpr, name string) bool {
	selector, ok := call.Fun.(*ast.SelectorExpr)
	return ok && strings.EqualFold(selector.Sel.Name, name) && len(call.Args) > 0
}

// productTexts returns all the texts in the product's source, and those that it logs as warnings.
func productTexts(t *testing.T) (texts, warnings []string) {
	err := filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case path == "../bench" || path == "../examples" || entry.IsDir() && path != ".." && strings.HasPrefix(entry.Name(), "."):
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if text := wording(node); text != gap {
				texts = append(texts, text)
			}
			if call, ok := node.(*ast.CallExpr); ok && calls(call, "warn") && wording(call.Args[0]) != gap {
				warnings = append(warnings, wording(call.Args[0]))
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return texts, warnings
}

// quotedMessages returns what troubleshooting.md quotes in the columns headed "Message".
func quotedMessages(t *testing.T) (messages []string) {
	inTable := false
	for line := range strings.Lines(read(t, "troubleshooting.md")) {
		inTable = strings.HasPrefix(line, "| Message |") || inTable && strings.HasPrefix(line, "|")
		if inTable {
			for _, m := range quoted.FindAllStringSubmatch(strings.Split(line, "|")[1], -1) {
				messages = append(messages, placeholder.ReplaceAllString(m[1], gap))
			}
		}
	}
	return messages
}

func TestTroubleshootingQuotesTheSource(t *testing.T) {
	texts, warnings := productTexts(t)
	messages := quotedMessages(t)
	for _, message := range messages {
		if !slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(text, message) }) {
			t.Errorf("goccl never says %q", message)
		}
	}
	for _, warning := range warnings {
		if !slices.ContainsFunc(messages, func(message string) bool { return strings.Contains(warning, message) }) {
			t.Errorf("troubleshooting.md lacks the warning %q", warning)
		}
	}
	if len(messages) == 0 || len(warnings) == 0 {
		t.Errorf("found %d messages in the page and %d warnings in the source", len(messages), len(warnings))
	}
}

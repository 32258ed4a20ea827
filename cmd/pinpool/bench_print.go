package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
)

// A resultPrinter prints results as they come: the rows of a table, or lines of JSON. On a terminal it keeps a
// line of progress below them.
type resultPrinter struct {
	out      io.Writer
	progress io.Writer
	json     bool
	format   string
	header   []any // until it is printed
}

func newResultPrinter(cmd *cobra.Command, asJSON bool, format string, header ...any) *resultPrinter {
	p := &resultPrinter{out: cmd.OutOrStdout(), progress: io.Discard, json: asJSON, format: format, header: header}
	if f, ok := cmd.ErrOrStderr().(*os.File); ok && report.IsTerminal(f) && os.Getenv("TERM") != "dumb" {
		p.progress = f
	}
	return p
}

// print prints result as JSON, or else cells.
func (p *resultPrinter) print(result any, cells ...any) error {
	p.clearProgress()
	if p.json {
		return json.NewEncoder(p.out).Encode(result)
	}
	if p.header != nil {
		if err := p.printRow(p.header); err != nil {
			return err
		}
		p.header = nil
	}
	return p.printRow(cells)
}

func (p *resultPrinter) printRow(cells []any) error {
	_, err := fmt.Fprintln(p.out, strings.TrimRight(fmt.Sprintf(p.format, cells...), " "))
	return err
}

func (p *resultPrinter) showProgress(done, total int, current fmt.Stringer) {
	fmt.Fprintf(p.progress, "\r\x1b[K[%d/%d] %v", done+1, total, current)
}

func (p *resultPrinter) clearProgress() { fmt.Fprint(p.progress, "\r\x1b[K") }

// Package chart draws latency and bandwidth against message size.
package chart

import (
	"cmp"
	"errors"
	"image/color"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/pinpool/pinpool/internal/bench"
)

// A Chart is a set of lines. The zero value is empty.
type Chart struct {
	lines []*line
}

type line struct {
	label   string
	dashed  bool
	results []bench.SendResult
}

// Add adds a result to the line with the given label. Dashed lines are for what is there only to compare with.
// Empty messages have no place on a logarithmic axis, and are left out.
func (c *Chart) Add(label string, dashed bool, r bench.SendResult) {
	if r.Size == 0 || r.LatencyNS <= 0 {
		return
	}
	i := slices.IndexFunc(c.lines, func(l *line) bool { return l.label == label })
	if i < 0 {
		i = len(c.lines)
		c.lines = append(c.lines, &line{label: label, dashed: dashed})
	}
	l := c.lines[i]
	l.results = append(l.results, r)
	slices.SortStableFunc(l.results, func(a, b bench.SendResult) int { return cmp.Compare(a.Size, b.Size) })
}

const width, height, margin = 800, 330, 10

// Save draws the chart in an SVG file.
func (c *Chart) Save(path string) error {
	if len(c.lines) == 0 {
		return errors.New("there is nothing to plot; measure a size above 0")
	}
	latency, latencyErr := c.panel("Latency, µs (lower is better)", func(r bench.SendResult) float64 { return r.LatencyNS / 1e3 })
	bandwidth, bandwidthErr := c.panel("Bandwidth, GB/s (higher is better)", func(r bench.SendResult) float64 { return r.BytesPerSecond / 1e9 })
	if err := cmp.Or(latencyErr, bandwidthErr); err != nil {
		return err
	}
	latency.Y.Scale, latency.Y.Tick.Marker = plot.LogScale{}, plot.TickerFunc(decadeTicks)
	latency.Y.Min = math.Pow(10, math.Floor(math.Log10(latency.Y.Min)))
	latency.Y.Max *= 1.5
	bandwidth.Y.Min, bandwidth.Y.Max = 0, 1.05*bandwidth.Y.Max
	bandwidth.Legend = plot.NewLegend() // One legend serves both.

	svg := vgsvg.New(width, height)
	page := draw.New(svg)
	page.SetColor(color.White) // for pages with a dark background
	page.Fill(page.Path())
	tiles := draw.Tiles{Rows: 1, Cols: 2, PadX: 2 * margin, PadTop: margin, PadBottom: margin, PadLeft: margin, PadRight: margin}
	latency.Draw(tiles.At(page, 0, 0))
	bandwidth.Draw(tiles.At(page, 1, 0))
	var text strings.Builder
	if _, err := svg.WriteTo(&text); err != nil {
		return err
	}
	// The font is not embedded, and a browser that lacks it would fall back to a serif.
	portable := strings.ReplaceAll(text.String(), "Liberation Sans", "Liberation Sans,Arial,Helvetica,sans-serif")
	return os.WriteFile(path, []byte(portable), 0o666)
}

// palette is Okabe and Ito's, which people with any colour vision can tell apart.
var palette = []color.RGBA{
	{0, 114, 178, 255}, {0, 158, 115, 255}, {86, 180, 233, 255}, {204, 121, 167, 255},
	{213, 94, 0, 255}, {230, 159, 0, 255}, {90, 90, 90, 255},
}

var glyphs = []draw.GlyphDrawer{draw.CircleGlyph{}, draw.BoxGlyph{}, draw.PyramidGlyph{}, draw.RingGlyph{}}

func (c *Chart) panel(title string, value func(bench.SendResult) float64) (*plot.Plot, error) {
	p := plot.New()
	p.Title.Text, p.Title.Padding, p.X.Label.Text = title, margin, "Message size"
	p.X.Scale, p.X.Tick.Marker = plot.LogScale{}, plot.TickerFunc(sizeTicks)
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.ThumbnailWidth = true, true, margin, 3*margin
	p.Legend.Padding, p.Legend.TextStyle.Font.Size, p.X.Label.Padding = 3, 10, margin/2
	for _, f := range []*font.Font{
		&p.Title.TextStyle.Font, &p.X.Label.TextStyle.Font, &p.X.Tick.Label.Font, &p.Y.Tick.Label.Font, &p.Legend.TextStyle.Font,
	} {
		f.Variant = "Sans"
	}
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 230}, color.Gray{Y: 230}
	p.Add(grid)

	for i, l := range c.lines {
		xys := make(plotter.XYs, len(l.results))
		for j, r := range l.results {
			xys[j] = plotter.XY{X: float64(r.Size), Y: value(r)}
		}
		stroke, points, err := plotter.NewLinePoints(xys)
		if err != nil {
			return nil, err
		}
		stroke.Color, stroke.Width = palette[i%len(palette)], 1.5
		points.GlyphStyle = draw.GlyphStyle{Color: stroke.Color, Radius: 2.2, Shape: glyphs[i%len(glyphs)]}
		if l.dashed {
			stroke.Dashes = []vg.Length{4, 3}
		}
		p.Add(stroke, points)
		p.Legend.Add(l.label, stroke, points)
	}
	if p.X.Min == p.X.Max {
		p.X.Min, p.X.Max = p.X.Min/2, p.X.Max*2
	}
	return p, nil
}

// sizeTicks marks powers of two, and labels as many as fit.
func sizeTicks(low, high float64) (ticks []plot.Tick) {
	first, last := int(math.Ceil(math.Log2(max(low, 1)))), int(math.Log2(high))
	for exponent := first; exponent <= last; exponent++ {
		tick := plot.Tick{Value: math.Exp2(float64(exponent))}
		if (exponent-first)%((last-first)/8+1) == 0 {
			tick.Label = bench.Size(tick.Value).String()
		}
		ticks = append(ticks, tick)
	}
	return ticks
}

// decadeTicks is plot.LogTicks without exponents in the labels.
func decadeTicks(low, high float64) []plot.Tick {
	ticks := plot.LogTicks{}.Ticks(low, high)
	for i, tick := range ticks {
		if tick.Label != "" {
			ticks[i].Label = strconv.FormatFloat(tick.Value, 'f', -1, 32)
		}
	}
	return ticks
}

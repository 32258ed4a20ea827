//go:build amd64 && !race

package hold

const storesAreOrdered = true

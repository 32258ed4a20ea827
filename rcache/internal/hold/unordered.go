//go:build !amd64 || race

package hold

// Other processors reorder ordinary stores, and the race detector takes no order from them.
const storesAreOrdered = false

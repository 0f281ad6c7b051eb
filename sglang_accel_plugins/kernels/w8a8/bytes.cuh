// A stage holds the codes as [128 inputs, column, byte], with the columns in the order that `Lane`
// describes.

DEVICE void fetch_weights(
    const TensorMap& codes, const TensorMap&, const Stage& stage, Source from, int column
) {
    const int first = from.step * (BLOCK_K / 128);
    tma_load_5d(stage.weights(), codes, column / 16, first, stage.has_weights());
}

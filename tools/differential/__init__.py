"""The differential tester: random graphs, run by Ferrule and by ONNX Runtime. See docs/differential-testing.md."""

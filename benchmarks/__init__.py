"""Speed and accuracy beside nnU-Net. See docs/performance.md."""

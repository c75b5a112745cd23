"""Self-configuring tumour segmentation in 3D CT, MRI and PET."""

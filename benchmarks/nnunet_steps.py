"""Run in nnU-Net's own environment: times its training steps on the CPU, and saves a checkpoint to predict with."""

import os
import sys
import time
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args

if __name__ == "__main__":
    dataset, steps = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(os.cpu_count())  # As nnUNetv2_train does for -device cpu.
    trainer = get_trainer_from_args(dataset, "3d_fullres", 0, device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    seconds = []
    for _ in range(steps):
        batch = next(trainer.dataloader_train)
        started = time.perf_counter()
        trainer.train_step(batch)
        seconds.append(time.perf_counter() - started)
    trainer.save_checkpoint(str(Path(trainer.output_folder) / "checkpoint_final.pth"))
    print(min(seconds))

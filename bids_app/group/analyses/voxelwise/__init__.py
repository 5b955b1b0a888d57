"""Voxelwise comparison of groups: tract-based spatial statistics (TBSS) and voxel-based morphometry (VBM)."""

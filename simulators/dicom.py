"""A writer of single-frame DICOM series, with an identifying name that tests can search for in the outputs."""

import numpy as np
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

PATIENT_NAME = "Zebedee^Quillon"
MPRAGE_TAGS = {"MRAcquisitionType": "3D", "ScanningSequence": ["GR", "IR"], "RepetitionTime": 2300, "EchoTime": 3}


def write_dicom_series(output_directory, image, series_number, description, **tags):
    """Write the integer-valued `image` as one DICOM file for each slice of its last axis.

    The patient's name is in every free-text field and in the file names. `tags` maps DICOM keywords to values that
    override the defaults, which describe an MPRAGE.
    """
    voxel_to_lps = np.diag([-1, -1, 1, 1]) @ image.affine
    voxel_sizes = np.linalg.norm(voxel_to_lps[:3, :3], axis=0)
    patient_name = tags.get("PatientName", PATIENT_NAME)
    default_tags = {
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "Manufacturer": "Siemens",
        "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"],
        "StudyInstanceUID": generate_uid(entropy_srcs=[patient_name]),
        "SeriesInstanceUID": generate_uid(entropy_srcs=[patient_name, str(series_number)]),
        "StudyDate": "20200101",
        "StudyTime": "120000",
        "PatientPosition": "HFS",
        "SeriesNumber": series_number,
        **dict.fromkeys(("PatientName", "PatientID", "ImageComments", "StudyDescription"), patient_name),
        **dict.fromkeys(("SeriesDescription", "ProtocolName"), f"{description} {patient_name.split('^')[0]}"),
        "ImageOrientationPatient": [f"{value:.9f}" for value in (voxel_to_lps[:3, :2] / voxel_sizes[:2]).T.ravel()],
        "PixelSpacing": [f"{voxel_sizes[1]:.7f}", f"{voxel_sizes[0]:.7f}"],
        "SliceThickness": f"{voxel_sizes[2]:.7f}",
        **MPRAGE_TAGS,
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for index in range(image.data.shape[2]):
        dataset = Dataset()
        dataset.update(default_tags | tags)
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = [f"{value:.7f}" for value in voxel_to_lps[:3] @ (0, 0, index, 1)]
        dataset.set_pixel_data(image.data[:, :, index].T.astype(np.int16), "MONOCHROME2", 16)
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.save_as(output_directory / f"{patient_name}_{series_number}_{index:03}.dcm", enforce_file_format=True)

name: histomode
display_name: histomode
categories: [Segmentation, Measurement, IO]
contributions:
  commands:
    - {id: histomode.read, title: Open an image or a result, python_name: "histomode._napari.reader:get_reader"}
    - {id: histomode.demo, title: Open the synthetic field, python_name: "histomode._napari.reader:make_demo_layers"}
    - {id: histomode.vessels, title: Count vessels, python_name: "histomode._napari.widgets:VesselWidget"}
    - {id: histomode.nuclei, title: Count nuclei, python_name: "histomode._napari.widgets:NucleusWidget"}
    - {id: histomode.segment, title: Segment, python_name: "histomode._napari.widgets:SegmentWidget"}
    - {id: histomode.threshold, title: Threshold, python_name: "histomode._napari.widgets:ThresholdWidget"}
    - {id: histomode.brain, title: Segment brain, python_name: "histomode._napari.widgets:BrainWidget"}
    - {id: histomode.smooth, title: Smooth, python_name: "histomode._napari.widgets:SmoothWidget"}
    - {id: histomode.series, title: Open series, python_name: "histomode._napari.series_widget:SeriesWidget"}
  readers:
    - command: histomode.read
      accepts_directories: true
      filename_patterns: [
        "*.png", "*.jpg", "*.jpeg", "*.bmp",
        "*.tif", "*.tiff", "*.btf", "*.tf2", "*.tf8", "*.lsm", "*.stk", "*.qptiff",
        "*.svs", "*.ndpi", "*.scn", "*.bif", "*.mrxs", "*.vms", "*.vmu", "*.avs", "*.svslide",
        "*.nii", "*.nii.gz", "*.img", "*.mgz", "*.mgh", "*.dcm", "*.dicom", "*.ima",
        "*.czi", "*.nd2", "*.lif",
      ]
  sample_data:
    - {key: demo, display_name: Synthetic stained vessels, command: histomode.demo}
  widgets:
    - {command: histomode.vessels, display_name: Count vessels}
    - {command: histomode.nuclei, display_name: Count nuclei}
    - {command: histomode.segment, display_name: Segment}
    - {command: histomode.threshold, display_name: Threshold}
    - {command: histomode.brain, display_name: Segment brain}
    - {command: histomode.smooth, display_name: Smooth}
    - {command: histomode.series, display_name: Open series}

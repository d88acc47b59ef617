"""Docling's own pipeline for the model, with its defaults but for the faster float type and the thread count."""

import json
import os
import sys

from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import TransformersVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

job = json.loads(sys.argv[1])
engine = TransformersVlmEngineOptions(torch_dtype=job["precision"], compile_model=False)
options = VlmPipelineOptions(
    vlm_options=VlmConvertOptions.from_preset("granite_docling", engine_options=engine),
    accelerator_options=AcceleratorOptions(num_threads=os.cpu_count(), device="cpu"),
)
converter = DocumentConverter(
    format_options={InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)}
)
document = converter.convert(job["pdf"]).document
print(json.dumps({"pages": [document.export_to_markdown(page_no=number) for number in sorted(document.pages)]}))
